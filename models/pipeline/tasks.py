"""The pipelines that can be served, and what each takes.

One is listed only if its whole input is a text, an image or a sound. The others take paths and
URLs inside their inputs, and would open them.
"""

from typing import Any, Literal, NamedTuple

from transformers.models.auto import modeling_auto
from transformers.pipelines import TASK_ALIASES


class PipelineTask(NamedTuple):
    """One of the kinds of work that transformers calls a task."""

    takes: Literal["text", "image", "sound"]
    parameters: tuple[str, ...] = ()
    """The parameters that a producer may set for one item."""
    models: str = ""
    """The name in transformers' table of its model classes, if those imply this task."""
    mixes_sizes: bool = True
    """Whether items of different sizes can share a pass, with no change to their outputs."""
    options: tuple[str, ...] = ()
    """The pipeline's further parameters, which only the queue's options may set."""
    defaults: dict[str, Any] = {}  # noqa: RUF012  # A field of a tuple, which nothing changes.


ENTITIES = "token-classification"
GENERATION = "text-generation"
SPEECH = "automatic-speech-recognition"
# The defaults that truncate take effect only for a text that `long_text` has let through.
TASKS = {
    "text-classification": PipelineTask(
        "text",
        ("top_k",),
        "SEQUENCE_CLASSIFICATION",
        options=("function_to_apply",),
        defaults={"truncation": True},
    ),
    ENTITIES: PipelineTask(
        "text",
        ("aggregation_strategy",),
        "TOKEN_CLASSIFICATION",
        options=("ignore_labels", "stride"),
    ),
    "zero-shot-classification": PipelineTask(
        "text",
        ("candidate_labels", "multi_label"),
        options=("hypothesis_template",),
        defaults={"hypothesis_template": "This example is {}."},
    ),
    "fill-mask": PipelineTask(
        "text",
        ("top_k",),
        "MASKED_LM",
        options=("targets",),
        defaults={"tokenizer_kwargs": {"truncation": True}},
    ),
    "feature-extraction": PipelineTask(
        "text", mixes_sizes=False, options=("return_tensors",), defaults={"truncation": True}
    ),
    GENERATION: PipelineTask(
        "text", models="CAUSAL_LM", mixes_sizes=False, defaults={"handle_long_generation": "hole"}
    ),
    "image-classification": PipelineTask(
        "image", ("top_k",), "IMAGE_CLASSIFICATION", options=("function_to_apply",)
    ),
    "image-feature-extraction": PipelineTask(
        "image", mixes_sizes=False, options=("pool", "image_processor_kwargs", "return_tensors")
    ),
    "zero-shot-image-classification": PipelineTask(
        "image",
        ("candidate_labels",),
        "ZERO_SHOT_IMAGE_CLASSIFICATION",
        options=("hypothesis_template",),
        defaults={"hypothesis_template": "This is a photo of {}."},
    ),
    "object-detection": PipelineTask("image", ("threshold",), "OBJECT_DETECTION", False),
    "image-segmentation": PipelineTask(
        "image",
        ("threshold",),
        "SEMANTIC_SEGMENTATION",
        mixes_sizes=False,
        options=("subtask", "mask_threshold", "overlap_mask_area_threshold"),
    ),
    "audio-classification": PipelineTask(
        "sound", ("top_k",), "AUDIO_CLASSIFICATION", False, options=("function_to_apply",)
    ),
    SPEECH: PipelineTask(
        "sound",
        ("language", "prompt", "temperature", "return_timestamps", "return_language"),
        "SPEECH_SEQ_2_SEQ CTC",
        mixes_sizes=False,
    ),
}


def choose_task(model: str, given: object, architectures: list[str]) -> str:
    """The task that the option names, or else the one that the model's class is for."""
    choices = f"set --option task=TASK, to one of {', '.join(TASKS)}"
    if given is not None:
        if (name := TASK_ALIASES.get(str(given), str(given))) not in TASKS:
            raise ValueError(f"the task {given!r} cannot be served; {choices}")
        return name
    for name, task in TASKS.items():
        for kind in task.models.split():
            for classes in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values():
                if set(architectures) & ({classes} if isinstance(classes, str) else {*classes}):
                    return name
    raise ValueError(f"the model {model!r} does not say what it is for; {choices}")
