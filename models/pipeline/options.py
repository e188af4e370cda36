"""Turns a queue's options into the parameters of every call, and refuses those with no effect.

A pipeline takes any keyword, and most pipelines pass over those that they do not know.
"""

from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..options import check_count
from .speech import is_ctc, is_whisper
from .tasks import ENTITIES, GENERATION, SPEECH, TASKS
from .texts import default_new_tokens, set_limit

_REPLACED = {
    "batch_size": "set max_batch_size",
    "num_workers": "leave it out",
    **dict.fromkeys(
        ("truncation", "tokenizer_kwargs", "tokenize_kwargs", "handle_long_generation"),
        "set long_text or max_length",
    ),
}
_NOT_FOR_WHISPER = (
    "chunk_length_s",
    "stride_length_s",
    "condition_on_prev_tokens",
    "do_sample",
    "max_length",
    "num_return_sequences",
)
_FOR_CTC = ("chunk_length_s", "stride_length_s", "decoder_kwargs")
_FOR_INSTANCES = ("threshold", "mask_threshold", "overlap_mask_area_threshold")


def check_long_text(long_text: object, task: str) -> bool:
    """Whether a text over the limit is truncated."""
    if long_text == "split":
        raise ValueError("long_text=split is for embed; set it to refuse or truncate")
    if long_text not in ("refuse", "truncate"):
        raise ValueError(f"long_text must be refuse or truncate, not {long_text!r}")
    if long_text == "truncate" and task == ENTITIES:
        raise ValueError(f"{task} reads the whole text, so leave out long_text=truncate")
    if long_text == "truncate" and not (_reads_text(task) or task == SPEECH):
        raise ValueError(f"{task} reads no text, so leave out long_text=truncate")
    return long_text == "truncate"


def check_long_media(long_media: object, task: str) -> bool:
    """Whether only the start is read of an animation, or of a sound that is too long."""
    if long_media not in ("refuse", "truncate"):
        raise ValueError(f"long_media must be refuse or truncate, not {long_media!r}")
    if long_media == "truncate" and (TASKS[task].takes == "text" or task == SPEECH):
        raise ValueError(f"{task} cuts no image or sound, so leave out long_media=truncate")
    return long_media == "truncate"


def prepare(pipe: Any, task: str, options: dict[str, Any]) -> dict[str, Any]:
    """Set the pipeline's limit in tokens, and return the parameters of every call."""
    options = dict(options)
    if task in (GENERATION, SPEECH):
        options |= options.pop("generate_kwargs", {})
    max_length = options.pop("max_length", None) if _reads_text(task) else None
    if max_length is not None:
        check_count("max_length", max_length)
    if task == GENERATION:
        options["max_new_tokens"] = _new_tokens(pipe, options.get("max_new_tokens"), max_length)
    elif _reads_text(task):
        set_limit(pipe, task, max_length)
    for name in options:
        _check_option(pipe, task, name)
    if task == SPEECH and not is_whisper(pipe):  # The option says what the model was made for.
        options["model_language"] = options.pop("language", None)
    if isinstance(labels := options.get("candidate_labels"), str):
        options["candidate_labels"] = list(filter(None, map(str.strip, labels.split(","))))
    if task == "zero-shot-image-classification":  # A call's own tokenizer_kwargs are dropped.
        pipe._preprocess_params["tokenizer_kwargs"] = {"truncation": True}
    if task == "image-feature-extraction":
        options["pool"] = _serve_pooled(pipe.model, options.get("pool"))
    return TASKS[task].defaults | options


def parameter_names(pipe: Any, task: str) -> tuple[str, ...]:
    """The parameters that a producer may set for one item."""
    return () if _finds_no_instances(pipe, task) else TASKS[task].parameters


def _reads_text(task: str) -> bool:
    return TASKS[task].takes == "text" or "candidate_labels" in TASKS[task].parameters


def _finds_no_instances(pipe: Any, task: str) -> bool:
    """Semantic segmentation labels every pixel, so it has no thresholds."""
    return task == "image-segmentation" and not any(
        hasattr(pipe.image_processor, f"post_process_{kind}_segmentation")
        for kind in ("panoptic", "instance")
    )


def _check_option(pipe: Any, task: str, name: str) -> None:
    if name in _REPLACED:
        raise ValueError(f"the option {name} cannot be used; {_REPLACED[name]}")
    if task == SPEECH and is_whisper(pipe) and name in _NOT_FOR_WHISPER:
        raise ValueError(f"the option {name} has no effect on Whisper here; leave it out")
    if task == GENERATION or (task == SPEECH and not is_ctc(pipe)):
        return  # `generate` refuses a name that it does not know.
    known = [*parameter_names(pipe, task), *(_FOR_CTC if task == SPEECH else TASKS[task].options)]
    if _finds_no_instances(pipe, task):
        known = [one for one in known if one not in _FOR_INSTANCES]
    if name not in known:
        raise ValueError(
            f"{task} has no option {name} for this model; it takes {', '.join(known) or 'none'}"
        )


def _new_tokens(pipe: Any, given: object, max_length: int | None) -> int | None:
    """Set the limit, and return the tokens to generate. None means as many as reach the limit."""
    saved = pipe.model.generation_config.to_diff_dict()
    if given is None and max_length is None:
        given = saved.get("max_new_tokens")
        max_length = None if given else saved.get("max_length")
    set_limit(pipe, GENERATION, max_length)
    if given is None:
        return None if max_length else default_new_tokens(pipe.tokenizer)
    limit = pipe.tokenizer.model_max_length
    if (count := check_count("max_new_tokens", given)) >= limit:
        raise ValueError(
            f"max_new_tokens is {count}, and the model reads {limit} tokens in all; set it lower"
        )
    return count


def _serve_pooled(model: Any, pool: object) -> bool:
    """Whether the output is one vector. If so, the model is made to return nothing else.

    The checks at load look at a model's first output, and many checkpoints lack a pooler. A model
    of texts and images, such as CLIP, gives the vector that it compares with a text's.
    """
    has_two_towers = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")
    if has_two_towers and pool is False:
        raise ValueError("this model gives one vector for an image, so leave out pool=false")
    if not (has_two_towers or pool):
        return False
    forward = model.get_image_features if has_two_towers else model.forward

    def pooled(**inputs: Any) -> Any:
        if (vectors := getattr(forward(**inputs), "pooler_output", None)) is None:
            raise ValueError("this model has no pooler, so leave out the option pool")
        return BaseModelOutputWithPooling(pooler_output=vectors)

    model.forward = pooled
    return True
