"""OpenAI's request for embeddings, and the answer that a handler's vectors make."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, Self

import msgspec
import numpy as np
from pydantic import Field, field_validator

from ....base.errors import TaskFailed
from ....base.values import codec
from ....client import AsyncTask
from ...errors import ApiError
from ...limits import MAX_OPTION_BYTES, MAX_REPEATED_BYTES
from ...outputs import output as output_of
from .answers import Json, usage_total, wrong_kind
from .shapes import Strict, Texts

_MAX_FLOAT32 = np.finfo(np.float32).max


class EmbeddingRequest(Strict):
    """A request for the vectors of some texts."""

    model: str
    """A queue."""
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, lt=2**31)
    """With the built-in `embed`, any up to the model's own. Otherwise only that."""
    prompt: str | None = None
    """Goes before each text. Only for the built-in `embed`, as are the next two."""
    prompt_name: str | None = Field(default=None, max_length=MAX_OPTION_BYTES)
    long_text: Literal["refuse", "truncate"] | None = None
    """For a text that the model cannot read whole, in place of the queue's option."""

    _is_for_embed: bool = False

    @field_validator("long_text", mode="before")
    @classmethod
    def _is_not_split(cls, value: object) -> object:
        if value == "split":
            raise ValueError(
                "this route gives one vector for each input, so it takes refuse or truncate; "
                "to split a text, send it to /queues/QUEUE/tasks"
            )
        return value

    def for_handler(self, built_in: str) -> Self:
        """Say which built-in handler serves the queue. Any but `embed` gets only plain texts."""
        if built_in in ("rerank", "generate"):
            raise wrong_kind(self.model, f"vectors, since it is {built_in}")
        self._is_for_embed = built_in == "embed"
        return self

    def inputs(self) -> Sequence[object]:
        fields = "dimensions", "prompt", "prompt_name", "long_text"
        shared = {name: value for name in fields if (value := getattr(self, name)) is not None}
        if not self._is_for_embed and (name := min(shared.keys() - {"dimensions"}, default="")):
            message = f"{name} needs a queue that the built-in embed serves; leave it out"
            raise ApiError(400, "unsupported_parameter", message, name)
        if not (shared and self._is_for_embed):
            return self.input
        repeated = len((self.prompt or "").encode(errors="replace")) * (len(self.input) - 1)
        if repeated > MAX_REPEATED_BYTES:
            message = (
                f"the prompt, repeated for each text, comes to {repeated} bytes; "
                f"the limit is {MAX_REPEATED_BYTES}, so send fewer texts in one request"
            )
            raise ApiError(400, "invalid_request", message, "prompt")
        return [shared | {"text": text} for text in self.input]


@contextmanager
def naming_long_input(tasks: Sequence[AsyncTask]) -> Iterator[None]:
    """Around a reading of the tasks' outputs in order, which raises the first one's failure."""
    try:
        yield
    except TaskFailed as error:
        for index, task in enumerate(tasks) if error.error_type == "TextTooLong" else ():
            try:
                output_of(task)
            except TaskFailed:
                raise _too_long(index, error.message.partition(";")[0]) from None
        raise


def embedding_list(
    request: EmbeddingRequest, tasks: Sequence[AsyncTask], outputs: Iterable[object]
) -> Json:
    data = [
        {"object": "embedding", "index": index, "embedding": _embedding(request, index, output)}
        for index, output in enumerate(outputs)
    ]
    tokens = usage_total(tasks, "prompt_tokens")
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    if truncated := usage_total(tasks, "truncated"):
        usage["truncated"] = truncated
    return {"object": "list", "model": request.model, "data": data, "usage": usage}


def not_finite(what: str) -> ApiError:
    """For the output of a user's own handler, which JSON would show as null."""
    message = f"the handler gave NaN or infinity for {what}"
    return ApiError(502, "invalid_output", message, headers={"x-should-retry": "false"})


def _too_long(index: int, cause: str) -> ApiError:
    message = f"input[{index}] is too long: {cause}; shorten it, or set long_text to truncate"
    return ApiError(400, "context_length_exceeded", message, f"input.{index}")


def _embedding(request: EmbeddingRequest, index: int, output: object) -> object:
    match output:  # On a queue whose long_text is split, a text that fits is one part.
        case [{"start": _, "vector": whole}]:
            output = whole
        case [{"start": _, "vector": _}, *others]:
            raise _too_long(index, f"the model needs {len(others) + 1} parts to read it")
    vector = None
    with suppress(ValueError):  # Ragged lists.
        vector = np.asarray(output) if isinstance(output, list | np.ndarray) else None
    if vector is None or vector.ndim != 1 or vector.dtype.kind not in "iuf":
        raise wrong_kind(request.model, "vectors")
    if not (np.abs(vector) <= _MAX_FLOAT32).all():  # NaN fails too.
        raise not_finite(f"the vector of input[{index}]")
    if request.dimensions not in (None, len(vector)):
        message = f"dimensions must be {len(vector)}, the model's own; it cannot be changed"
        raise ApiError(400, "unsupported_parameter", message, "dimensions")
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return msgspec.Raw(codec.encode(vector, "json"))
