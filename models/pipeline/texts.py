"""Holds a text to the model's limit in tokens, as the option `long_text` says."""

from typing import Any

from ..lengths import TextTooLong, position_limit
from .tasks import ENTITIES, GENERATION

_MAX_WINDOW = 8192
"""The most tokens in a window of token classification, and in the probe at load."""
MAX_WINDOWED_CHARACTERS = 1_000_000
"""Token classification keeps the scores of all of a text's tokens until its last window."""
_DEFAULT_NEW_TOKENS = 256
_FIRST_COUNTED = 2**16
_SIGLIP_TOKENS = 64
"""The pipeline cuts SigLIP's labels at this length, whatever the model says."""


def set_limit(pipe: Any, task: str, max_length: int | None) -> None:
    """Give the tokeniser the lowest limit that applies. The pipelines take theirs from it."""
    limits = [pipe.tokenizer.model_max_length, position_limit(pipe.model), max_length]
    if task == ENTITIES:
        limits.append(_MAX_WINDOW)
    elif "siglip" in pipe.model.config.model_type:
        limits.append(_SIGLIP_TOKENS)
    pipe.tokenizer.model_max_length = min(filter(None, limits))


def full_length_text(tokenizer: Any, start: str) -> str | None:
    """A text that goes on from `start` past the limit, unless that is too high to try at load."""
    limit = tokenizer.model_max_length
    return start + " a" * limit if limit <= _MAX_WINDOW else None


def is_too_long(what: str, tokens: int, limit: int, truncates: bool, exact: bool = True) -> bool:
    """Whether it will be truncated. Where that is not allowed, it is refused."""
    if tokens > limit and not truncates:
        raise TextTooLong(
            f"{what} has {'' if exact else 'over '}{tokens} tokens, and the limit is {limit}; "
            "shorten it, or give the queue the option long_text=truncate"
        )
    return tokens > limit


def check_text(
    tokenizer: Any, task: str, value: Any, parameters: dict[str, Any], truncates: bool
) -> bool:
    """Whether the pipeline will truncate this text or pair. It raises if it must not run."""
    if task == ENTITIES:
        if len(value) > MAX_WINDOWED_CHARACTERS:
            raise TextTooLong(
                f"the text has {len(value)} characters, and the limit is "
                f"{MAX_WINDOWED_CHARACTERS}; split it"
            )
        return False
    texts = list(value.values()) if isinstance(value, dict) else [value]
    limit, added = tokenizer.model_max_length, tokenizer.num_special_tokens_to_add(len(texts) > 1)
    what = "the pair of texts" if len(texts) > 1 else "the text"
    if "candidate_labels" in parameters:
        if not value:
            raise ValueError("the text is empty")
        what = "the text with its longest label"
        added = tokenizer.num_special_tokens_to_add(True) + _label_tokens(tokenizer, parameters)
        if added >= limit:  # The pipeline truncates only the text.
            raise TextTooLong(
                f"a label takes {added} of the model's {limit} tokens, which leaves none for "
                "the text; shorten the label"
            )
    elif task == GENERATION:
        new = parameters["max_new_tokens"]
        what, limit = f"the text, which must leave room for max_new_tokens ({new}),", limit - new
        texts = [parameters.get("prefix", "") + value]
    counts, exact = zip(*(_count(tokenizer, text, limit) for text in texts), strict=True)
    truncated = is_too_long(what, sum(counts) + added, limit, truncates, all(exact))
    if task == "fill-mask":
        _check_masks(tokenizer, value, truncated)
    return truncated


def default_new_tokens(tokenizer: Any) -> int:
    return int(min(_DEFAULT_NEW_TOKENS, tokenizer.model_max_length // 2))


def tokens_left(tokenizer: Any, text: str) -> int:
    """How many tokens can be generated after a text. For one that leaves none, the default."""
    limit = tokenizer.model_max_length - tokenizer.num_special_tokens_to_add()
    return max(0, limit - _count(tokenizer, text, limit)[0]) or default_new_tokens(tokenizer)


def check_labels(tokenizer: Any, parameters: dict[str, Any], truncates: bool) -> bool:
    """Whether the pipeline will truncate one of the labels for an image."""
    tokens = _label_tokens(tokenizer, parameters) + tokenizer.num_special_tokens_to_add()
    return is_too_long("a label in its template", tokens, tokenizer.model_max_length, truncates)


def _label_tokens(tokenizer: Any, parameters: dict[str, Any]) -> int:
    sentences = list(map(parameters["hypothesis_template"].format, parameters["candidate_labels"]))
    return max(map(len, tokenizer(sentences, add_special_tokens=False, verbose=False).input_ids))


def _count(tokenizer: Any, text: str, limit: int) -> tuple[int, bool]:
    """Its tokens, and whether those are all. Of a huge text, it counts enough to refuse it."""
    size = _FIRST_COUNTED
    while True:
        count = len(tokenizer.encode(text[:size], add_special_tokens=False, verbose=False))
        if size >= len(text) or count > 2 * limit:
            return count, size >= len(text)
        size *= 4


def _check_masks(tokenizer: Any, text: str, truncated: bool) -> None:
    if not (masks := text.count(tokenizer.mask_token)):
        raise ValueError(f"the text has no {tokenizer.mask_token}; put one where a word is wanted")
    if truncated and tokenizer.encode(text, truncation=True).count(tokenizer.mask_token_id) < masks:
        raise TextTooLong(
            f"truncating the text to {tokenizer.model_max_length} tokens would cut off "
            f"a {tokenizer.mask_token}; shorten it"
        )
