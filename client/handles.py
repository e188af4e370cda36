"""The bases of the blocking and the asynchronous handles. Nothing here waits or does I/O."""

from collections.abc import Callable
from typing import Any

from typing_extensions import TypeVar

from ..base.errors import TaskRejected
from .core.session import Session
from .core.tracked import TrackedTask
from .jobs.control import Jobs

T = TypeVar("T")
In = TypeVar("In", contravariant=True, default=Any)
Out = TypeVar("Out", covariant=True, default=Any)


class TaskHandle:
    """The part of Task and AsyncTask that needs no round trip to Redis.

    `session` and `tracked` are for jitney's own commands and gateway, and are not public.
    """

    __slots__ = ("session", "tracked")

    def __init__(self, session: Session, tracked: TrackedTask) -> None:
        self.session = session
        self.tracked = tracked

    @property
    def id(self) -> str:
        """The task's id, with which `Queue.task` finds it again."""
        return self.tracked.name

    @property
    def details(self) -> dict[str, Any]:
        """How the task ran. It is empty until this handle has the result.

        Its keys are `attempts`, `queued_ms`, `run_ms`, `batch_size`, `instance` and `cached`. Where
        they apply, it also has `model_version`, `usage`, a chain's last `queue`, and `retry_of`,
        the id of the failed task that this one repeats.
        """
        return self.tracked.details()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} of {self.session.keys.queue!r}>"


class JobHandle:
    """The part of Job and AsyncJob that needs no round trip to Redis."""

    def __init__(self, session: Session, job_id: str) -> None:
        self.session = session
        self._jobs = Jobs(session)
        self.id: str = job_id
        """The job's id, with which `Queue.job` finds it again."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} of {self.session.keys.queue!r}>"


def all_admitted(
    outcomes: list[TrackedTask | TaskRejected], handle: Callable[[TrackedTask], T]
) -> list[T]:
    """The tasks, or an error that tells which inputs were admitted and which refused."""
    admitted = {at: handle(got) for at, got in enumerate(outcomes) if isinstance(got, TrackedTask)}
    if len(admitted) == len(outcomes):
        return list(admitted.values())
    refused = {at: got for at, got in enumerate(outcomes) if isinstance(got, TaskRejected)}
    index, first = next(iter(refused.items()))
    error = type(first)(
        f"{len(refused)} of {len(outcomes)} inputs were refused, "
        f"the first at index {index}: {first}",
        first.code,
    )
    error.admitted, error.refused = admitted, refused
    raise error
