"""Errors, split by whose fault they are. All survive pickling, so they cross process pools."""

from collections.abc import Mapping
from typing import Any


class JitneyError(Exception):
    """The base of jitney's errors. A wait that times out raises the built-in `TimeoutError`.

    A malformed URL or setting raises a `JitneyError` that is also a `ValueError`.
    """


class TaskFailed(JitneyError):
    """The handler failed on this task.

    `code` names the kind of failure, such as `handler_error` or `crashed`. `error_type`, `message`
    and `traceback` are those of the handler's exception.
    """

    def __init__(
        self, message: str, code: str = "handler_error", error_type: str = "", traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.error_type = error_type
        self.traceback = traceback
        if traceback:
            self.add_note(f"\nIn the handler:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f"{self.error_type}: {self.message}" if self.error_type else self.message


class TaskExpired(JitneyError):
    """The task's `ttl` ran out before it started."""


class TaskCancelled(JitneyError):
    """The task was cancelled."""


class TaskRejected(JitneyError):
    """The task was refused and never ran. `code` says why.

    When `submit_many` raises it, `admitted` maps the index of each admitted input to its task, and
    `refused` maps that of each other input to its error.
    """

    def __init__(self, message: str, code: str = "invalid_task") -> None:
        super().__init__(message)
        self.code = code
        self.admitted: Mapping[int, Any] = {}
        self.refused: Mapping[int, TaskRejected] = {}


class QueueFull(TaskRejected):
    """The queue, the tenant's share of it or Redis is full. The same task may be admitted later."""

    def __init__(self, message: str, code: str = "queue_full") -> None:
        super().__init__(message, code)


class TaskNotFound(JitneyError):
    """Redis knows no such task or job, or no longer keeps it."""


class StreamRestarted(JitneyError):
    """The handler has started the task over, so discard the chunks that you have read."""


class ModelVersionChanged(JitneyError):
    """The next output of a `map` is from another model version, and the queue refuses to mix."""


class BrokerUnavailable(JitneyError):
    """Redis cannot be reached or used."""


class StartError(JitneyError):
    """A worker cannot start or go on. The message is one line, for the operator."""


class Retry(JitneyError):
    """A handler raises or returns this to ask for another attempt at a task.

    The task waits `delay` seconds, or by default a backoff that doubles with each attempt. Once it
    has had `max_attempts`, it fails with the code `retries_exhausted`.
    """

    def __init__(self, message: object = "", *, delay: float | None = None) -> None:
        if delay is not None and not 0 <= delay <= 1e9:
            raise ValueError(f"delay must be from 0 to 1e9 seconds, not {delay!r}")
        super().__init__(message)
        self.delay = delay


def first_line(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
