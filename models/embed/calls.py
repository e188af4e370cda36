"""The calls that either path makes of a model, whether it embeds texts or scores pairs."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modality import infer_modality
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from torch import Tensor

from .prompts import Prompt

Model = SentenceTransformer | CrossEncoder
Text = str | tuple[str, str]
"""What a model reads as one sequence. For a cross-encoder that is a query and a document."""


def preprocess(
    model: Model, texts: Sequence[Text], prompt: Prompt, **options: Any
) -> dict[str, Any]:
    """The model's inputs. A text stays text, even if it is the path or URL of some media."""
    marked: Any = texts if reads_only_text(model) else [_as_text(model, text) for text in texts]
    features = model.preprocess(marked, prompt=prompt.text, **options, **prompt.keywords)
    # The library keeps every prompt that it has measured, and tasks may bring any number of them.
    for module in model.modules() if "prompt_length" in features else ():
        if len(measured := vars(module).get("_prompt_length_mapping", {})) > 16:
            measured.clear()
    return features


def count_tokens(model: Model, text: Text, prompt: Prompt, truncated: bool = False) -> int:
    """The text's tokens, with the prompt and the special ones: all, or those that are kept."""
    settings = {"padding": False} | ({} if truncated else {"truncation": False})
    options = {
        "text": settings | {"verbose": False},
        "chat_template": settings,
        "common": {"return_tensors": None},
    }
    with ExitStack() as undo:
        for tokenizer in () if truncated else truncating_static_tokenizers(model):
            undo.callback(tokenizer.enable_truncation, **tokenizer.truncation)
            tokenizer.no_truncation()
        features = preprocess(model, [text], prompt, processing_kwargs=options)
    return np.asarray(features.get("input_ids", ())).size


def truncating_static_tokenizers(model: Model) -> list[Any]:
    """Static embeddings ignore a call's options, and truncate as their tokeniser's file says."""
    modules = () if isinstance(model[0], Transformer) else model[0].modules()
    tokenizers = (one.tokenizer for one in modules if isinstance(one, StaticEmbedding))
    return [tokenizer for tokenizer in tokenizers if tokenizer.truncation]


def forward(model: Model, features: dict[str, Any], keywords: dict[str, Any]) -> Tensor:
    """A row for each sequence: its vector, or its score before the activation."""
    outputs: dict[str, Tensor] = model(features, **keywords)
    if isinstance(model, CrossEncoder):
        return outputs["scores"].reshape(-1, 1)
    return outputs["sentence_embedding"][:, : model.truncate_dim]


def reads_only_text(model: Model) -> bool:
    return model.modalities in (["text"], ["text", "message"])


def would_be_opened(model: Model, text: str) -> bool:
    """Whether the library would take this text for the path or URL of media, and load that."""
    return not reads_only_text(model) and infer_modality(text) != "text"


def _as_text(model: Model, text: Text) -> object:
    if isinstance(text, tuple):
        return tuple(_as_text(model, part) for part in text)
    return {"text": text} if would_be_opened(model, text) else text
