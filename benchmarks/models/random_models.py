"""An encoder and a decoder with random weights, and tokenisers for them, made with no network.

A pass takes as long whatever the weights are. The vectors and texts mean nothing.
"""

from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    BertConfig,
    BertTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from jitney.cli.sample import sentences

from .baselines import WORDS

_MINILM = {
    "vocab_size": 30522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}
_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "initializer_range": 576**-0.5,
}
_LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "initializer_range": 2048**-0.5,
}
_QWEN_HALF_B = _LLAMA_1B | {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "initializer_range": 896**-0.5,
}
_TINY = {"vocab_size": 2000, "hidden_size": 72, "intermediate_size": 72, "num_hidden_layers": 2}
# BertConfig's defaults are those of BERT-base.
_ENCODERS: dict[str, dict[str, Any]] = {
    "tiny": _MINILM | _TINY,
    "MiniLM-L6": _MINILM,
    "BERT-base": {},
}
_DECODERS: dict[str, dict[str, Any]] = {
    # Smaller weights would leave the layers no say, and the model would repeat its last token.
    "tiny": _SMOLLM2 | _TINY | {"initializer_range": 0.3},
    "SmolLM2-135M": _SMOLLM2,
    "Qwen2.5-0.5B": _QWEN_HALF_B,
    "Llama-3.2-1B": _LLAMA_1B,
}


def _save_weights(kind: Any, config: Any, folder: Path, device: str, dtype: str) -> None:
    """A GPU draws a billion weights in a moment, where a CPU takes many seconds."""
    torch.manual_seed(0)
    with torch.device(device):
        model = kind.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder)


def embedder(folder: Path, shape: str, device: str = "cpu", dtype: str = "float32") -> str:
    config = BertConfig(**_ENCODERS[shape])
    _save_weights(AutoModel, config, folder, device, dtype)
    tokenizer = BertTokenizer().train_new_from_iterator(
        sentences(4096), config.vocab_size, show_progress=False
    )
    tokenizer.save_pretrained(folder)
    transformer = Transformer(str(folder), max_seq_length=256)
    modules = [transformer, Pooling(config.hidden_size), Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


def generator(folder: Path, shape: str, device: str = "cpu", dtype: str = "float32") -> str:
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = LlamaConfig(**_DECODERS[shape], **ends)
    _save_weights(AutoModelForCausalLM, config, folder, device, dtype)
    # Every token has a spelling, or outputs that differ would pass for equal.
    words = ["<end>", "<unknown>", *WORDS]
    words += [f"w{number}" for number in range(len(words), config.vocab_size)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    # As with a real tokeniser, each word brings its space, even the first.
    tokenizer.decoder = decoders.Replace(Regex("^"), " ")
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    return str(folder)
