"""The private protocol that an instance drives: add tasks, step, abort a task.

Every task that is added appears in exactly one report, as an output or as a failure.
A list-to-list handler usually needs one step; an engine may take as many as it likes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, Protocol, Self, runtime_checkable

from msgspec import Struct

from .records import Failure

SAMPLED = "sampled"
"""An engine sets this in the usage of a task whose output it drew at random, with no given seed.

The worker takes it out again, and keeps that output from the cache.
"""


class EngineTask(Struct, array_like=True, gc=False):
    """What an engine needs to know of a task."""

    key: int
    input: bytes
    codec: str = "msgpack"
    size: int = 1
    deadline: float = math.inf
    """On time.monotonic(), which the processes of one machine share."""
    tenant: bytes = b""
    stream: bool = False
    resume: list[bytes] = []
    """The private states of the chunks that an earlier attempt published, in order."""
    id: bytes = b""
    """This and `traceparent` are given only to a handler whose work a server does."""
    traceparent: str = ""
    priority: int = 1


class Chunk(Struct, array_like=True, gc=False):
    """A piece of a streaming task's output."""

    key: int
    data: bytes
    """Encoded with the task's codec."""
    state: bytes = b""
    """Stored with the chunk and never shown: what a later attempt needs to go on from here."""


class Report(Struct, array_like=True, tag=True):
    """What one step finished, by task key.

    One batch may have many reports: it gets several calls of the handler if one raises, and a call
    takes several steps if it yields. `batch_size` and `run_s` are about one call. For the whole
    batch, wait for the report that is `released`, and read its `device_s` and the `Batch`.
    """

    outputs: dict[int, bytes] = {}
    failures: dict[int, Failure] = {}
    batch_size: int = 0
    """The sum of the sizes in the call, or step of generate, that has ended; else 0."""
    run_s: float = 0.0
    """The time that it spent in the handler."""
    chunks: list[Chunk] = []
    """They are published before this report's outputs."""
    restarts: list[int] = []
    """Tasks whose chunks so far, but for those in this report, are void."""
    usage: dict[int, dict[str, int]] = {}
    gauges: dict[str, int] = {}
    """What is known of the instance now, for the metrics."""
    began_at: float = 0.0
    """When the instance began the batch, on time.monotonic()."""
    ended_at: float = 0.0
    """When it ended this step."""
    batch: int = 0
    """The number of the batch that took the step; 0 if all the instance's tasks step together."""
    released: bool = False
    """The handler is done with the batch. Tasks that are left of it are in `postprocess`."""
    costs: dict[int, float] = {}
    """Where tasks join and leave at every step: the part of `run_s` that each has caused."""
    paused: bool = False
    """The batch is not done, and other batches may start between its steps."""
    paused_s: float = 0.0
    """How long the instance has worked on other batches since this one began."""

    @property
    def device_s(self) -> float:
        """How long the batch has had the instance."""
        return self.ended_at - self.began_at - self.paused_s

    def add(self, key: int, outcome: bytes | Failure) -> None:
        if isinstance(outcome, Failure):
            self.failures[key] = outcome
        else:
            self.outputs[key] = outcome


class Metered:
    """A built-in list-to-list handler that tells what each input of its last call used.

    An async one sets `usage` as it returns or yields its outputs, with no await in between.
    """

    usage: list[dict[str, int]]


class Resumes:
    """An engine that goes on from a task's published chunks, if its own model made them."""

    model_version = ""


class Failing(Exception):
    """Raised or returned by a built-in handler, to end a task's attempt with just this failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.error)
        self.failure = failure

    @classmethod
    def for_input(cls, error: Exception) -> Self:
        """For an input that the model cannot take. A handler returns it as that task's output."""
        return cls(Failure.of(error, "invalid_input"))


class Remote(ABC):
    """A built-in async handler whose work is done by a server, which may be down."""

    @abstractmethod
    def connect(self, tell: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        """It is entered around all calls. `tell` gets why it is unavailable, or "" if it is not.

        That must happen once at the start, and at each change. An unavailable instance is not
        ready and gets no tasks. A request that fails says whose fault that may be, in the
        `refusal` of its Failure, and the worker decides whether the task is charged for it.
        """


wants_chunks = ContextVar("wants_chunks", default=False)
"""In a call of an async handler, whether any of its tasks streams."""

current_task: ContextVar[EngineTask] = ContextVar("current_task")
"""In a call of a `Remote` handler, its one task."""

usage_so_far: ContextVar[Callable[[], dict[str, int]]] = ContextVar("usage_so_far")
"""A `Remote` handler may set this in a call, to tell what its task has used if it is cut short."""


class Preparing(ABC):
    """A built-in list-to-list handler that can do part of a call ahead, as `LooksAhead` does."""

    prepared: Any = None
    """Set to what `prepare` returned, before a call that may or may not have the same inputs."""

    @abstractmethod
    def prepare(self, inputs: list[Any]) -> Any: ...


class Stepping(ABC):
    """A built-in list-to-list handler whose call may be long, so an instance runs it in steps.

    `batch_timeout_s` applies to each step, and a call that no task wants any more ends after one.
    """

    @abstractmethod
    def steps(self, inputs: list[Any]) -> Generator[None, None, Any]:
        """It yields between two steps, and returns the outputs."""

    def all_steps(self, inputs: list[Any]) -> Any:
        steps = self.steps(inputs)
        while True:
            try:
                next(steps)
            except StopIteration as stop:
                return stop.value


class Pausing(Stepping):
    """A handler whose calls keep nothing in it between two steps, so that they can take turns."""

    @abstractmethod
    def length_class(self, input: Any) -> int:
        """A guess at how long it takes. Each class gets a call of its own, the lowest first."""


class Prepared(list[EngineTask]):
    """Tasks with what their engine made of them ahead, which is freed when they are."""

    def __init__(self, tasks: list[EngineTask], work: Any) -> None:
        super().__init__(tasks)
        self.work = work


@runtime_checkable
class LooksAhead(Protocol):
    """An engine that may be given `Prepared` tasks."""

    def prepare(self, tasks: list[EngineTask]) -> Any:
        """Runs on another thread, on tasks that may never start, so it must leave no trace."""


class Engine(Protocol):
    """Runs a handler on the tasks that it is given, one bounded step at a time."""

    @property
    def slots(self) -> int | None:
        """How many tasks it runs at once, if they join and leave at every step; else None."""

    @property
    def busy(self) -> bool:
        """Whether a task is still to be reported."""

    def add(self, tasks: list[EngineTask]) -> None: ...

    def step(self) -> Report:
        """Do a bounded piece of work. An exception means that the process is no longer sound."""

    def abort(self, key: int) -> None:
        """Report the task as aborted at the next step. An unknown key is ignored."""
