"""Running a request again whole, when the model's version has changed among its inputs."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import msgspec
from fastapi import FastAPI

from ...base.errors import ModelVersionChanged
from ...client.core.encoding import encode_inputs
from ..errors import RETRY_LATER, ApiError

MAX_KEPT_BYTES = 32 * 2**20
MAX_RERUNS = 2
_BYTES_PER_INPUT = 48
"""What Python spends on one besides its payload."""


class KeptInputs:
    """The inputs of the requests that wait, as far as there is room for them.

    A request that finds no room is still answered. Only if its version changes must its caller
    send it again, which stock clients do by themselves.
    """

    def __init__(self) -> None:
        self._by_request: dict[object, tuple[list[bytes], int]] = {}
        self._bytes = 0

    def keep(self, request: object, inputs: Sequence[object]) -> None:
        """For inputs that were all admitted, and so can be encoded."""
        payloads = [one for one in encode_inputs(inputs) if isinstance(one, bytes)]
        size = sum(map(len, payloads)) + _BYTES_PER_INPUT * len(payloads)
        if self._bytes + size <= MAX_KEPT_BYTES:
            self._by_request[request] = payloads, size
            self._bytes += size

    def of(self, request: object) -> list[msgspec.Raw]:
        """Empty if they were not kept."""
        return [*map(msgspec.Raw, self._by_request.get(request, ([], 0))[0])]

    def drop(self, request: object) -> None:
        self._bytes -= self._by_request.pop(request, ([], 0))[1]


def send_again(error: ModelVersionChanged) -> ApiError:
    message = f"{error}; send the request again"
    return ApiError(503, "model_version_changed", message, headers=RETRY_LATER)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.kept_inputs = KeptInputs()
    yield
