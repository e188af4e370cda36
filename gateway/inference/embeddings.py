"""OpenAI's request for embeddings, and the answer that a handler's vectors make."""

import base64
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, Self

import msgspec
import numpy as np
from pydantic import Field

from ...base import codec
from ...client import AsyncTask
from ..errors import ApiError
from ..limits import MOST_OPTION_BYTES, MOST_REPEATED_BYTES
from .answers import Json, usage_total, wrong_kind
from .shapes import Strict, Texts


class EmbeddingRequest(Strict):
    """A request for the vectors of some texts."""

    model: str
    """A queue."""
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, lt=2**31)
    """With the built-in `embed`, any up to the model's own. Otherwise only that."""
    prompt: str | None = None
    """Goes before each text. Only for the built-in `embed`, as is `prompt_name`."""
    prompt_name: str | None = Field(default=None, max_length=MOST_OPTION_BYTES)

    _is_for_embed: bool = False

    def for_handler(self, built_in: str) -> Self:
        """Say which built-in handler serves the queue. Any but `embed` gets only plain texts."""
        self._is_for_embed = built_in == "embed"
        return self

    def inputs(self) -> Sequence[object]:
        shared = self.model_dump(include={"dimensions", "prompt", "prompt_name"}, exclude_none=True)
        if not self._is_for_embed and (name := min(shared.keys() - {"dimensions"}, default="")):
            message = (
                f"{name} needs a queue that the built-in embed serves, "
                "with no worker of version 0.1.0; put it in the text"
            )
            raise ApiError(400, "unsupported_parameter", message, name)
        if not (shared and self._is_for_embed):
            return self.input
        repeated = len((self.prompt or "").encode(errors="replace")) * (len(self.input) - 1)
        if repeated > MOST_REPEATED_BYTES:
            message = (
                f"the prompt, repeated for each text, comes to {repeated} bytes; "
                f"the limit is {MOST_REPEATED_BYTES}, so send fewer texts in one request"
            )
            raise ApiError(400, "invalid_request", message, "prompt")
        return [shared | {"text": text} for text in self.input]


def embedding_list(
    request: EmbeddingRequest, tasks: Sequence[AsyncTask], outputs: Iterable[object]
) -> Json:
    data = [
        {"object": "embedding", "index": index, "embedding": _embedding(request, output)}
        for index, output in enumerate(outputs)
    ]
    tokens = usage_total(tasks, "prompt_tokens")
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": request.model, "data": data, "usage": usage}


def _embedding(request: EmbeddingRequest, output: object) -> object:
    vector = None
    with suppress(ValueError):  # Ragged lists.
        vector = np.asarray(output) if isinstance(output, list | np.ndarray) else None
    if vector is None or vector.ndim != 1 or vector.dtype.kind not in "iuf":
        raise wrong_kind(request.model, "vectors")
    if request.dimensions not in (None, len(vector)):
        message = f"dimensions must be {len(vector)}, the model's own; it cannot be changed"
        raise ApiError(400, "unsupported_parameter", message, "dimensions")
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return msgspec.Raw(codec.encode(vector, "json"))
