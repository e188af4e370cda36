"""The place where one task's result arrives, and what that result means to its caller."""

import json
from collections.abc import Callable
from typing import Any

from ..base import codec
from ..base.errors import JitneyError, TaskCancelled, TaskExpired, TaskFailed
from ..broker.producer import Fields, pairs, rejection


class Slot:
    __slots__ = ("__weakref__", "fields", "id", "reply")

    def __init__(self, task_id: bytes, reply: str = "") -> None:
        self.id = task_id
        self.reply = reply
        """The reply stream on which Redis is known to announce the result."""
        self.fields: Fields | None = None

    @property
    def name(self) -> str:
        return self.id.decode(errors="replace")

    def status(self) -> str:
        return self._result()[b"status"].decode()

    def output(self) -> Any:
        """The output of a task that has ended, or its error, raised."""
        result = self._result()
        if result[b"status"] == b"ok":
            try:
                return codec.decode(result[b"output"], result[b"codec"].decode())
            except codec.CodecError as error:
                raise TaskFailed(f"the output cannot be read: {error}", "invalid_output") from None
        raise _error(result)

    def details(self) -> dict[str, Any]:
        result = self._result()
        return {
            name.decode(): read(result[name]) for name, read in _DETAILS.items() if name in result
        }

    def _result(self) -> dict[bytes, bytes]:
        return dict(pairs(self.fields or []))


_DETAILS: dict[bytes, Callable[[bytes], Any]] = {
    b"attempts": int,
    b"queued_ms": int,
    b"run_ms": int,
    b"batch_size": int,
    b"instance": bytes.decode,
    b"usage": json.loads,
}


def _error(result: dict[bytes, bytes]) -> JitneyError:
    message, code, kind, trace = (
        result.get(name, b"").decode(errors="replace")
        for name in (b"error", b"code", b"error_type", b"traceback")
    )
    match result[b"status"]:
        case b"rejected":
            return rejection(result[b"code"], result[b"error"])
        case b"expired":
            return TaskExpired(message)
        case b"cancelled":
            return TaskCancelled(message)
    return TaskFailed(message, code, kind, trace)
