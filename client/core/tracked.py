"""What a client knows of one task, and what its result means to the caller."""

import json
from collections.abc import Callable
from typing import Any

from ...base.errors import JitneyError, TaskCancelled, TaskExpired, TaskFailed
from ...base.values import codec
from ...base.values.converters import Converter
from ...broker.results import Result, rejection

_DETAILS: dict[str, Callable[[str], Any]] = {
    "attempts": int,
    "queued_ms": int,
    "run_ms": int,
    "batch_size": int,
    "instance": str,
    "model_version": str,
    "queue": str,
    "retry_of": str,
    "usage": json.loads,
}


class TrackedTask:
    """A task's id, and its result once that has arrived."""

    __slots__ = ("__weakref__", "forgotten", "id", "reply", "result")

    def __init__(self, task_id: bytes, reply: str = "") -> None:
        self.id = task_id
        self.reply = reply
        """The reply stream on which Redis is known to announce the result."""
        self.result: Result | None = None
        self.forgotten = False

    @property
    def name(self) -> str:
        return self.id.decode(errors="replace")

    def output(self, convert: Converter | None = None) -> Any:
        """The output of a task that has ended, or its error, raised."""
        assert self.result
        return output_of(*self.result, convert)

    def usage(self) -> dict[str, Any]:
        """That of `details`, at less cost."""
        text = self.result and self.result[0].get("usage")
        return json.loads(text) if text else {}

    def details(self) -> dict[str, Any]:
        fields = self.result[0] if self.result else {}
        details = {name: read(fields[name]) for name, read in _DETAILS.items() if name in fields}
        return details | {"cached": "cached" in fields} if "attempts" in fields else details


def output_of(fields: dict[str, str], output: bytes, convert: Converter | None = None) -> Any:
    """A result's output, or its error, raised. `convert` makes it of the caller's type."""
    if fields["status"] != "ok":
        raise _error(fields)
    try:
        value = codec.decode(output, fields["codec"])
    except codec.CodecError as error:
        raise TaskFailed(f"the output cannot be read: {error}", "invalid_output") from None
    try:
        return convert(value) if convert else value
    except (ValueError, TypeError) as error:
        raise TaskFailed(f"the output is not of its type: {error}", "invalid_output") from None


def _error(fields: dict[str, str]) -> JitneyError:
    message, code = fields["error"], fields["code"]
    match fields["status"]:
        case "rejected":
            return rejection(code, message)
        case "expired":
            return TaskExpired(message)
        case "cancelled":
            return TaskCancelled(message)
    return TaskFailed(message, code, fields.get("error_type", ""), fields.get("traceback", ""))
