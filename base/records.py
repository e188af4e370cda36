"""The records that pass between the broker, the scheduler and the worker."""

import math
import traceback
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from .options import DEFAULTS, Options

_TEXT_LIMIT = 16_000
LONG_WAIT_S = 30.0
"""A caller is told of a longer wait for another server, and is not kept waiting."""


class Progress(Struct, gc=False):
    """How far a streaming task's chunks have got."""

    epoch: int
    """How often it has started over."""
    seq: int
    """The next chunk's number."""
    resume: list[bytes]
    """The private states of the chunks that were published before this attempt."""


class Standing(Struct, frozen=True, gc=False):
    """What the whole fleet has lately seen of a tenant's tasks, as of their pull."""

    cost_s: float = 0.001
    """The device time of one unit of size. The pull has charged the tenant so much in advance."""
    is_measured: bool = False
    """False while that is only what the queue's tasks cost in general."""
    is_failing: bool = False


class HeldTask(Struct, eq=False, gc=False):
    """A task that a worker has pulled. Its times are on the worker's monotonic clock."""

    key: int
    """Unique in this worker, even if it pulls the same ticket twice."""
    ticket: int
    """Its place in the queue."""
    id: bytes = b""
    input: bytes = b""
    admitted_at: float = 0.0
    deadline: float = math.inf
    codec: str = "msgpack"
    priority: int = 1
    """0 is high, 1 normal and 2 low."""
    tenant: bytes = b""
    size: int = 1
    batch_key: bytes = b""
    instance: str = ""
    traceparent: str = ""
    options: Options = DEFAULTS
    """All of its options. The fields above repeat those that the scheduler reads."""
    entry: str = ""
    """The name of the entry that stores it."""
    standing: Standing = Standing()
    pulled_ms: int = 0
    """On Redis's clock."""
    offset: int = 0
    attempts: int = 0
    """Attempts spent before this one."""
    alone: bool = False
    """It was near a crash, so it runs in a batch of its own."""
    on_trial: bool = False
    """It was near two crashes, so a worker's death costs it an attempt from now on."""
    progress: Progress | None = None
    """None unless it streams."""
    started_at: float | None = None
    """Set where tasks start one by one, and not with their batch."""
    device_s: float = 0.0
    """A sequence's share of the steps so far."""
    lost: bool = False
    """It was cancelled or reclaimed, so this worker may no longer publish anything of it."""


class Demand(Struct, frozen=True):
    """How much a worker can take from a queue, counted in task sizes."""

    room: int
    """What its instances can start soon."""
    idle_room: int
    """The part of `room` that they can start now."""
    pinned_room: dict[str, int]
    """Each instance's room for the tasks that are pinned to it."""
    idle: bool
    batch_size: int
    """What Redis gathers of one batch key, and the room of a task that was near a crash."""
    spare: tuple[int, ...] = ()
    """The room that each priority has even if `room` is used, highest first.

    So an urgent task never waits in Redis behind those that the worker holds, and the worker has
    tasks of the lower priorities at hand when it owes them their share.
    """

    @property
    def largest_room(self) -> int:
        return max(self.room, *self.spare, 0)


class Charge(Struct, gc=False):
    """What some tasks of one tenant and priority have cost. Redis corrects its turn by this."""

    tenant: bytes
    priority: int
    seconds: float = 0.0
    """The device time that it must pay for."""
    estimate: float = 0.0
    """What the pulls have charged for these tasks in advance, which is given back."""
    size: int = 0
    """That of the tasks which ran in this time. It is 0 if the time says nothing of their cost."""
    tasks: int = 0
    failures: int = 0


class LatencyReport(Struct, frozen=True):
    """How a worker is doing against its queue's `latency_target_ms`."""

    target_ms: float
    priority: int | None = None
    """The highest that has had tasks lately, to which the target applies."""
    p95_ms: float | None = None
    batch_size: int | None = None
    """The size to which batches of lower priorities are kept, if they are."""
    obstacle: str = ""
    """Why the target cannot be met, if it cannot."""


class InstanceCount(Struct, frozen=True):
    """An instance whose handler is loaded, and its consumer count."""

    id: str
    device: str
    consumers: int
    running_since: float = 0.0
    """When its current batch began, on Redis's clock. 0 if it is idle, or has only just begun."""
    model_version: str = ""


RefusalKind = Literal["failed", "cut_off", "unavailable", "limited", "denied"]


class Refusal(Struct, frozen=True, array_like=True):
    """How the server behind `proxy` or `webhook` has turned down a request that may pass later.

    | kind | the server | at fault |
    |---|---|---|
    | failed | answered with a plain error, hung up, or took too long | either |
    | cut_off | died while it had the request | the server, unless the task has killed it |
    | unavailable | is loading, overloaded or down | the server |
    | limited | wants fewer requests | the server |
    | denied | refuses the operator's credentials or account | the server |
    """

    kind: RefusalKind
    reason: str
    """It quotes nothing that the server said, so it may be logged."""
    canary_passed: bool | None = None
    """Whether the server then took a trivial request of the handler's own, if it was sent one."""


class Hold(Struct, frozen=True):
    """Why a worker keeps tasks from their server. It publishes the times on Redis's clock."""

    kind: RefusalKind
    reason: str
    since: float
    refused_at: float
    """When the server last refused a request."""
    next_try_at: float | None
    """When a task may next be sent as a probe. None while the server does not answer at all."""
    until: float = 0.0
    """When the server has told us to come back, if it has."""
    is_certain: bool = True
    """False while only one input has been refused, which may be that input's own fault.

    For one task's hold, it is True if the task is postponed, so that no worker takes it.
    """

    def shifted(self, seconds: float) -> "Hold":
        """The same on a clock that is so far ahead."""
        times = {
            name: getattr(self, name) for name in ("since", "refused_at", "next_try_at", "until")
        }
        return replace(self, **{name: moment + seconds for name, moment in times.items() if moment})


class WorkerCounts(Struct, frozen=True):
    """What a worker publishes about itself with each pull."""

    name: str
    instances: list[InstanceCount]
    loading: int = 0
    order: str = ""
    """The id of the last ScaleOrder that was carried out, or that failed with `order_error`."""
    order_error: str = ""
    version: str = ""
    paused: bool = False
    """Whether this one worker was told to stop pulling, as Flower can tell it."""
    on_demand: bool = False
    """It has started, and loads its instances when they have work."""
    unloaded: int = 0
    error: str = ""
    """Why an instance cannot load or serve."""
    hold: Hold | None = None
    """Set while the queue's server takes no requests."""
    task_holds: dict[str, Hold] = {}
    """The tasks that the server has just refused, by their ids in hexadecimal."""
    pace: float = 0.0
    """The requests a second to which the server's rate limit has slowed this worker, if it has."""
    latency: LatencyReport | None = None

    @property
    def is_ready(self) -> bool:
        return self.on_demand or bool(self.instances)


class ScaleOrder(Struct, frozen=True):
    """An operator's order to one worker, to have instances on just these devices."""

    id: str
    devices: tuple[str, ...]


Step = Literal["waiting", "loading", "loaded", "switched", "done", "failed", "gone", "dropped"]


class ReloadStep(Struct, frozen=True):
    """How far one worker has got with a reload."""

    step: Step = "waiting"
    version: str = ""
    """That of the new model, once it has loaded."""
    error: str = ""
    exclusive: bool = False
    """Whether the worker refuses mixed versions."""


class Reload(Struct, frozen=True):
    """An operator's order to replace a queue's instances. See broker/lua/lib/reload.lua."""

    id: str
    model: str
    model_version: str
    phase: Literal["loading", "switching", "done", "failed"]
    workers: dict[str, ReloadStep]
    """By the name under which Redis knows each."""
    error: str = ""


class ModelState(Struct, frozen=True):
    """What a worker tells of its model with each heartbeat."""

    version: str = ""
    exclusive: bool = False
    reload: str = ""
    """The id of the reload that `step` belongs to."""
    step: ReloadStep = ReloadStep()
    identity: str = ""
    """That of the model whose results the cache may give out. Empty if the cache is off."""


class Rival(NamedTuple):
    """A live worker that serves another model version."""

    worker: str
    version: str


class Failure(Struct, frozen=True, array_like=True):
    """Why an attempt gave no output."""

    status: Literal["error", "rejected", "expired", "cancelled"]
    code: str
    error: str
    error_type: str = ""
    traceback: str = ""
    retry: bool = False
    """Another attempt is due, if the task has one left."""
    delay_s: float | None = None
    exception: str = ""
    """Its class and arguments as JSON, from which Celery's caller raises it again."""
    refusal: Refusal | None = None
    """Set if the failure comes from another server. `delay_s` is then that server's Retry-After."""

    @classmethod
    def of(cls, error: BaseException, code: str = "handler_error") -> Self:
        try:
            message = str(error)
        except Exception:
            message = "(its message could not be printed)"
        trace = "".join(traceback.format_exception(error))
        return cls("error", code, _fit(message), type(error).__name__, _fit(trace))


class Run(Struct, frozen=True):
    """Where and when a task ran."""

    instance: str
    started_at: float
    run_s: float
    batch_size: int
    model_version: str = ""
    is_exclusive: bool = False
    """Its queue refuses mixed versions."""
    model_identity: str = ""
    """As in `ModelState`."""


class Ending(Struct, gc=False):
    """How an attempt at a task ended: with its encoded output, or with a failure."""

    task: HeldTask
    outcome: bytes | Failure
    run: Run | None = None
    usage: dict[str, int] | None = None
    is_sampled: bool = False
    """Another run would give another output, so the cache must not give out this one."""


EXPIRED = Failure("expired", "expired", "the task's ttl ran out before it started")
ABORTED = Failure("cancelled", "cancelled", "the task was cancelled")


def _fit(text: str) -> str:
    """Make text short enough to store, keeping both ends, and valid as UTF-8."""
    if len(text) > _TEXT_LIMIT:
        text = f"{text[: _TEXT_LIMIT // 2]} [...] {text[-_TEXT_LIMIT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
