"""A causal language model with its tokeniser, and the limits that it sets on a request."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
import torch
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    ProcessorMixin,
)

from ..lengths import position_limit
from ..loading import explaining_load_errors, load_model, require_vocabulary
from .chat.template import ChatTemplate
from .defaults import Defaults, override_settings, read_defaults

log = structlog.get_logger()

_KIND = "a causal language model"
_PROBE = "The first rider has waited long enough, so the driver pulls out into the rain. " * 2
# For models such as BLOOM, whose positions have no end.
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class Checkpoint:
    """A causal language model on its device, with all that requests need to know of it."""

    name: str
    model: Any
    tokenizer: Any
    vocabulary: int
    context: int
    ends: frozenset[int]
    """The tokens that end an output."""
    defaults: Defaults
    template: ChatTemplate
    token_bytes: LLTokenizer | None
    """The bytes of each token, which grammars and logprobs need. None if they cannot be told."""


def load_checkpoint(name: str, device: str, dtype: str, overrides: object = None) -> Checkpoint:
    """`overrides` replace settings of the checkpoint's generation_config.json."""
    with explaining_load_errors(name, _KIND):
        is_mistral3 = AutoConfig.from_pretrained(name).model_type == "mistral3"
        tokenizer = _mistral3_tokenizer(name) if is_mistral3 else _tokenizer(name)
        if Path(name, "generation_config.json").exists():
            # The model's own loading passes over a file that is not JSON.
            GenerationConfig.from_pretrained(name)
    require_vocabulary(name, tokenizer)

    def read(dtype: str) -> Any:
        with explaining_load_errors(name, _KIND):
            if is_mistral3:
                return _mistral3_text_model(name, dtype)
            return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def probe(model: Any) -> Tensor:
        return plain_logits(model, probe_text(model, tokenizer))

    model = load_model(name, device, dtype, read, probe).requires_grad_(False)

    if overrides is not None:
        override_settings(model.generation_config, overrides)
    ends = model.generation_config.eos_token_id
    if ends is None:
        ends = tokenizer.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    vocabulary, context = model.get_input_embeddings().num_embeddings, _context(model)
    defaults = read_defaults(name, model.generation_config, ends, vocabulary, model.device)
    # On either path, tokens are picked by our sampler alone.
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]

    def next_token(tokens: list[int]) -> int:
        # A template may write a token that the model lacks. That fails chats, but not the load.
        known = [min(token, vocabulary - 1) for token in tokens[-context:]]
        return int(plain_logits(model, known)[-1].argmax())

    template = ChatTemplate(tokenizer, next_token)
    token_bytes = _token_bytes(name, tokenizer, vocabulary, ends)
    return Checkpoint(
        name,
        model,
        tokenizer,
        vocabulary,
        context,
        frozenset(ends),
        defaults,
        template,
        token_bytes,
    )


def probe_text(model: Any, tokenizer: Any) -> list[int]:
    """The tokens that the self-tests run on."""
    tokens: list[int] = tokenizer.encode(_PROBE)
    return tokens[: min(24, _context(model) - 1)]


def plain_logits(model: Any, tokens: list[int]) -> Tensor:
    """A row for each token, from the model's own forward pass."""
    row = torch.tensor([tokens], device=model.device)
    logits: Tensor = model(input_ids=row, use_cache=False).logits[0]
    return logits


def _mistral3_text_model(name: str, dtype: str) -> Any:
    """Mistral 3 loads only as a model of images and text. Text needs no image encoder."""
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    del model.model.vision_tower, model.model.multi_modal_projector
    return model


def _tokenizer(name: str, **options: object) -> Any:
    # Where mistral-common is installed, transformers would prefer it, and it has no chat template.
    return AutoTokenizer.from_pretrained(name, mistral_format=False, **options)


def _mistral3_tokenizer(name: str) -> Any:
    # Without the flag, the files of the first releases split some words wrongly.
    tokenizer = _tokenizer(name, fix_mistral_regex=True)
    if not tokenizer.chat_template:  # Those releases keep it with the processor's files.
        tokenizer.chat_template = ProcessorMixin.get_processor_dict(name)[0].get("chat_template")
    return tokenizer


def _token_bytes(name: str, tokenizer: Any, vocabulary: int, ends: list[int]) -> LLTokenizer | None:
    size = max(vocabulary, len(tokenizer))
    try:
        return from_tokenizer(tokenizer, size, [end for end in ends if end < size] or None)
    except ValueError as error:
        log.warning("structured_output_unavailable", model=name, reason=str(error))
        return None


def _context(model: Any) -> int:
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the model changes its frequencies for the whole batch, so one
        # sequence would alter the others, and void what is cached.
        return int(rope["original_max_position_embeddings"])
    return position_limit(model) or getattr(config, "max_seq_len", None) or _DEFAULT_CONTEXT
