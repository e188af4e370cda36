"""The bodies of the task routes. Only types are checked here: admission judges the values."""

from collections.abc import Iterable
from typing import Any, Literal, Self

import msgspec
from pydantic import ConfigDict, Field

from ..base.errors import TaskRejected
from .errors import ApiError, shorten
from .limits import MAX_INPUTS, MAX_OPTION_BYTES, MAX_STAGES
from .shapes import Shape


class _Options(Shape):
    """The task fields that the inputs of a batch may share."""

    reply_to: str | None = None
    """Also publish the result on this Redis stream of the queue."""
    priority: Literal["high", "normal", "low"] | None = None
    tenant: str | None = None
    """Tenants share a queue fairly. A tenant's key sets it."""
    size: int | None = None
    """Its share of max_batch_size; default 1."""
    batch_key: str | None = None
    """Tasks with different keys never share a batch."""
    instance: str | None = None
    """Run on this instance."""
    ttl: float | None = None
    """Seconds: expire if not started by then."""
    result_ttl: float | None = None
    """Seconds to keep the result and the id, if less than the queue's result_ttl_s."""
    delay: float | None = None
    """Seconds: do not start before then."""
    stream: bool | None = None
    """Keep chunks as they come, for the events route."""
    streaming: bool | None = None
    """Another spelling of stream."""
    traceparent: str | None = None
    """A W3C trace context. Default: the request's."""
    then: list[str] | None = Field(None, max_length=MAX_STAGES)
    """Queues. Each output is the next one's input, and the task's result is the last output."""
    notify: str | None = None
    """A queue that gets a notice when the task ends."""

    def options(self) -> dict[str, object]:
        given = self.model_fields_set - {"input", "inputs"}
        options = {name: getattr(self, name) for name in given}
        if {self.stream, self.streaming} >= {True, False}:
            raise TaskRejected("stream and streaming are one field, but differ; give one of them")
        for name, value in options.items():
            if isinstance(value, str) and len(value) > MAX_OPTION_BYTES:
                raise TaskRejected(
                    f"{name} is {len(value)} characters long; the limit is {MAX_OPTION_BYTES} bytes"
                )
        return options


class NewTask(_Options):
    """One input, and the fields of its task."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "hello"}]})

    input: Any
    id: str | None = None
    """Sending the same id and input again runs the task once."""

    @classmethod
    def of_query(cls, query: Iterable[tuple[str, str]]) -> Self:
        """The fields that come beside a body which is itself the input. That is left None."""
        fields: dict[str, Any] = {"input": None}
        for name, value in query:
            if name == "then":
                fields.setdefault(name, []).extend(_queues_in(value))
                continue
            if name in fields:
                message = f"{shorten(name)} is given twice"
                raise ApiError(400, "invalid_request", message, shorten(name))
            fields[name] = value
        fields.pop("wait", None)
        return cls.read(fields, from_text=True)


class NewTasks(_Options):
    """Several inputs, and the fields that their tasks share."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": ["hello", "world"]}]})

    inputs: list[Any] = Field(min_length=1, max_length=MAX_INPUTS)


class TaskState(Shape):
    """A task's status, and its result once it has ended."""

    id: str | None
    """Null for an input of a batch that was refused."""
    status: Literal[
        "delayed",
        "waiting",
        "running",
        "unknown",
        "ok",
        "error",
        "rejected",
        "expired",
        "cancelled",
    ]
    """unknown: the task was admitted, but Redis could not tell of it or the answer was full."""
    ahead: int | None = None
    """In a GET of a waiting or delayed task: about how many tasks will start first."""
    wait_s: float | None = None
    """Likewise, the seconds until it starts. Null while that is unknown."""
    hold: str | None = None
    """Why a wait has ended early: the server behind the queue takes no requests for now."""
    output: Any = None
    error: str | None = None
    code: str | None = None
    error_type: str | None = None
    traceback: str | None = None
    """The handler's. Tenants are not shown it."""
    attempts: int | None = None
    model_version: str | None = None
    queued_ms: int | None = None
    run_ms: int | None = None
    batch_size: int | None = None
    instance: str | None = None
    queue: str | None = None
    """For a chain, the stage in which it ended."""
    usage: dict[str, int] | None = None


class TaskStates(Shape):
    """The answer to a batch."""

    tasks: list[TaskState]
    """One for each input, in order."""


def _queues_in(text: str) -> list[str]:
    """A query has a list as JSON, or gives its name once for each item."""
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        return [text] if text else []
