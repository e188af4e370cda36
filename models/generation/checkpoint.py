"""A causal language model with its tokeniser, and the limits that it sets on a request."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

# For models such as BLOOM, whose positions have no end.
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model: Any
    tokenizer: Any
    vocabulary: int
    context: int
    ends: frozenset[int]
    """The tokens that end an output."""


def load_checkpoint(name: str, device: str, dtype: str) -> Checkpoint:
    try:
        # On the CPU first, so that a bad device is not reported as a bad model.
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise OSError(
            f"cannot load the model {name!r}: give a causal language model's folder, or its name "
            f"on the Hugging Face Hub (a private model needs HF_TOKEN)\n{error}"
        ) from error
    if not tokenizer.encode("a", add_special_tokens=False):
        raise OSError(f"cannot load the model {name!r}: it has no tokeniser files")
    model.to(torch.device(device)).eval().requires_grad_(False)

    ends = model.generation_config.eos_token_id
    if ends is None:
        ends = tokenizer.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    # Only the request decides how tokens are picked, on either path.
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
    vocabulary = model.get_input_embeddings().num_embeddings
    context = _context(model.config.get_text_config())
    return Checkpoint(name, model, tokenizer, vocabulary, context, frozenset(ends))


def _context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the model changes its frequencies for the whole batch, so one
        # sequence would alter the others, and void what is cached.
        return int(rope["original_max_position_embeddings"])
    for name in ("max_position_embeddings", "max_seq_len"):
        if (length := getattr(config, name, None) or 0) > 0:
            return int(length)
    return _DEFAULT_CONTEXT
