"""What a worker and its instance tell each other, as msgpack frames behind a length.

Beside that channel runs a second socket for claims. The worker writes each batch's number to
it, and both sides read from the same end: the instance to start the batch, the worker to revoke
it. The kernel gives the bytes to exactly one of them, whatever the handler does with the GIL.
"""

import io
import math
import struct
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import msgspec

from ..base.engine import EngineTask, Report
from ..base.records import Failure

if TYPE_CHECKING:
    from ..config import QueueSettings

LENGTH = CLAIM = struct.Struct("<Q")
_LARGE = 2**17


class _Message(msgspec.Struct, array_like=True, tag=True):
    """A message is told from the others by its class's name."""


class Snapshot(msgspec.Struct, array_like=True):
    """One revision of a model from the Hub: its folder in the cache, and the files in that."""

    repository: str
    folder: str
    files: list[str]


class Load(_Message):
    """The first message to an instance: what to load, and where."""

    handler: str
    device: str
    arguments: dict[str, Any]
    max_batch_size: int
    max_output_bytes: int
    log_level: str
    log_format: str
    settings: str
    """All of QueueSettings, as JSON. Reading it costs an import that most handlers can skip."""
    concurrency: int = 1
    preprocess: str | None = None
    postprocess: str | None = None
    hook_threads: int = 0
    model_version: str = ""
    batch_timeout_s: float = math.inf
    queue: str = ""
    """The queue's name, or "" if the handler runs with no worker."""
    snapshot: Snapshot | None = None
    """The model's files, if the worker has loaded it before."""

    @classmethod
    def of(cls, queue: "QueueSettings", device: str, log_level: str, log_format: str) -> Self:
        return cls(
            queue.handler,
            device,
            queue.options | ({} if queue.model is None else {"model": queue.model}),
            queue.max_batch_size,
            queue.max_output_bytes,
            log_level,
            log_format,
            queue.to_json(),
            queue.batches_at_once,
            queue.preprocess,
            queue.postprocess,
            queue.hook_threads,
            queue.model_version or "",
            queue.batch_timeout_s,
        )


class Add(_Message):
    """A batch, which may start once its number has been claimed."""

    number: int
    tasks: list[EngineTask]


class Revoked(_Message):
    """The batch will never be claimed, so its inputs can be freed."""

    number: int


class Abort(_Message):
    """The outputs of these tasks of a batch are no longer wanted."""

    batch: int
    keys: list[int]


class Ready(_Message):
    """The handler has loaded. It is sent again whenever `unavailable` changes."""

    warnings: list[str]
    model_version: str = ""
    source_folders: list[str] = []
    snapshot: Snapshot | None = None
    unavailable: str = ""
    """Why it can run no task for now, such as that its server is down."""
    is_async: bool = False


class LoadFailed(_Message):
    """The handler cannot be loaded, and the instance is about to exit."""

    reason: str
    traceback: str
    out_of_memory: bool = False


class Poisoned(_Message):
    """The instance can no longer be trusted to run anything, and is about to exit."""

    failure: Failure


class Payload(_Message):
    """So many raw bytes follow. They belong in the next empty output or chunk of the next Report.

    A large payload travels so, since putting it into a frame and taking it out would each copy it.
    """

    length: int


ToInstance = Load | Add | Revoked | Abort
FromInstance = Ready | LoadFailed | Report | Poisoned

decode_to_instance = msgspec.msgpack.Decoder(ToInstance).decode
_decode_from_instance = msgspec.msgpack.Decoder(FromInstance | Payload).decode
_encoder = msgspec.msgpack.Encoder()


def frame(message: ToInstance | FromInstance | Payload) -> bytearray:
    buffer = bytearray()
    _encoder.encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer


def detach_payloads(report: Report) -> list[bytes]:
    """Take the large outputs and chunks out of a report, in order. No encoded value is empty."""
    payloads = []
    if max(map(len, report.outputs.values()), default=0) >= _LARGE:
        for key, data in report.outputs.items():
            if len(data) >= _LARGE:
                payloads.append(data)
                report.outputs[key] = b""
    for chunk in report.chunks:
        if len(chunk.data) >= _LARGE:
            payloads.append(chunk.data)
            chunk.data = b""
    return payloads


class Reader:
    """Turns the bytes from an instance into its messages, with their payloads back in place."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._payloads: deque[io.BytesIO] = deque()
        self._missing = 0
        """The bytes of the last payload that are still to come."""

    def feed(self, data: bytes) -> Iterator[FromInstance]:
        buffer = self._buffer
        buffer += data
        while buffer:
            if self._missing:
                end = self._payloads[-1].write(memoryview(buffer)[: self._missing])
                self._missing -= end
                del buffer[:end]
                continue
            if len(buffer) < LENGTH.size:
                return
            end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            with memoryview(buffer) as view:
                message = _decode_from_instance(view[LENGTH.size : end])
            del buffer[:end]
            if isinstance(message, Payload):
                self._payloads.append(io.BytesIO())
                self._missing = message.length
            else:
                yield self._attach(message) if self._payloads else message

    def _attach(self, report: Report) -> Report:
        def take() -> bytes:
            return self._payloads.popleft().getvalue()  # It hands over its buffer, with no copy.

        report.outputs = {key: data or take() for key, data in report.outputs.items()}
        for chunk in report.chunks:
            chunk.data = chunk.data or take()
        return report
