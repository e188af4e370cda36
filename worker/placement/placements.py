"""The instances that one queue of a worker should have, whether or not they are loaded now."""

import asyncio
import hashlib
import itertools
import json
import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import structlog

from ...base.backoff import Backoff
from ...base.errors import StartError
from ...base.version import VERSION
from ...config import QueueSettings, WorkerConfig
from ...scheduler.swapping import InstanceState, State
from ..instances.supervisor import Instance, InstanceEvents, LoadError, Supervisor
from ..messages import Snapshot
from ..observer import Observer
from .swapper import Swapper
from .version_gate import VersionGate

Role = Literal["serving", "standby", "suspended", "leaving"]
"""During a reload, the new model is on standby. The old one is suspended if only one fits."""

_DECIDE_OUTPUTS = {"handler", "model", "options", "dtype", "preprocess", "postprocess"}


@dataclass(eq=False)
class Model:
    """The settings and files that instances load. Each `jitney reload` makes a new Model."""

    settings: QueueSettings
    snapshot: Snapshot | None = None
    """The files that a load has found on the Hub. Later loads take them from the cache."""
    is_edited: bool = False
    """Its source has changed since it was given its version."""
    _identities: dict[str, str] = field(default_factory=dict, init=False)

    def identity(self, version: str) -> str:
        """The name under which the cache knows this model's outputs, or "" if the cache is off.

        Workers with the same version and the same arguments get the same identity. Without a
        version, nothing shows that another load has the same code, so the identity is random.
        """
        if self.settings.caches and version not in self._identities:
            given = self.settings.model_dump(include=_DECIDE_OUTPUTS)
            name = version if version and not self.is_edited else secrets.token_hex()
            described = json.dumps([VERSION, name, given], sort_keys=True, default=str)
            self._identities[version] = hashlib.sha256(described.encode()).hexdigest()[:24]
        return self._identities.get(version, "")


@dataclass(eq=False)
class Placement:
    """An instance's id, device and model. These stay while the instance is unloaded."""

    id: str
    device: str
    model: Model
    role: Role = "serving"
    instance: Instance | None = None
    must_load: bool = False
    """A caller waits for its load. So it loads even with no work, and a failure is not retried."""
    is_new: bool = False
    """It is about to serve for the first time, so the tasks pinned to it wait for it."""
    version: str = ""
    error: LoadError | None = None
    backs_off: bool = False
    backoff: Backoff = field(default_factory=lambda: Backoff(first_s=0.5, max_s=30))

    @property
    def serves(self) -> bool:
        return bool(self.instance and self.instance.serves)

    @property
    def fault(self) -> str:
        if self.error:
            return self.error.reason
        return self.instance.unavailable if self.instance else ""

    @property
    def is_closing(self) -> bool:
        return bool(self.instance and self.instance.closing)


class Placements:
    """Keeps the list of the instances that one queue should have, and changes it on request.

    The `Swapper` decides when each may load, and the `VersionGate` when it may take tasks.
    """

    def __init__(
        self,
        queue: str,
        config: WorkerConfig,
        swapper: Swapper,
        events: InstanceEvents,
        observers: Sequence[Observer],
        background: asyncio.TaskGroup,
    ) -> None:
        self.queue = queue
        settings = config.queues[queue]
        self.model = Model(settings)
        """What a new placement gets. A reload replaces it."""
        self.all: dict[str, Placement] = {}
        self.swapper = swapper
        self.gate = VersionGate(queue, settings)
        self.supervisor = Supervisor(
            queue, config.settings, events, background, self._loaded, self._gone
        )
        self.changing = asyncio.Lock()
        """It is held for the whole of a scaling or a reload."""
        self._loads_lazily = config.settings.max_loaded is not None
        self.on_demand = self._loads_lazily or settings.idle_unload_s is not None
        self.has_started = self.is_stopping = False
        self.source_folders: list[str] = []
        self._worker = config.settings.name
        self._events = events
        self._observers = observers
        self._log = structlog.get_logger().bind(queue=queue)
        self._changed = asyncio.Event()
        self._is_busy = self._has_backlog = False
        swapper.add(self)

    # What there is

    def current(self) -> list[Placement]:
        return [one for one in self.all.values() if one.role in ("serving", "suspended")]

    def unloaded(self) -> int:
        return sum(not one.instance for one in self.current()) if self.on_demand else 0

    def loading(self) -> int:
        """How many placements do not serve, although they are loaded or ought to be."""
        return sum(
            not one.serves for one in self.all.values() if one.instance or not self.on_demand
        )

    def up_by_id(self) -> dict[str, bool]:
        """For each instance, whether the tasks pinned to it should wait for it."""
        return {one.id: one.is_new or (one.serves and not one.is_closing) for one in self.current()}

    def error(self) -> str:
        """Why some instance cannot serve, or ""."""
        return self.gate.conflict or next(filter(None, (p.fault for p in self.all.values())), "")

    # Changes

    async def scale(self, devices: Sequence[str]) -> None:
        """Have instances on just these devices. Raises StartError if a new one cannot serve.

        The new ones load before the old ones go, so a failure leaves things as they were.
        """

        def reason() -> str:
            return next((one.error.reason for one in added if one.error), self.gate.conflict)

        def is_done() -> bool:
            return self.gate.is_settled and not any(one.must_load for one in added)

        async with self.changing:
            if self.is_stopping:
                return
            missing, surplus = list(devices), []
            for placement in self.current():
                if placement.device in missing:
                    missing.remove(placement.device)
                else:
                    surplus.append(placement)
            added = [self.add(device, self.model) for device in missing]
            for placement in added:
                placement.must_load = placement.is_new = not self._loads_lazily
            self.advance()
            await self.until(lambda: is_done() or bool(reason()) or self.is_stopping)
            if failed := reason():
                await self.remove(added)
                raise StartError(failed)
            self.has_started = True
            await self.remove(surplus)

    async def stop(self) -> None:
        """Let running batches finish, and end every instance."""
        self.is_stopping = True
        await self.remove(list(self.all.values()))

    def add(self, device: str, model: Model, role: Role = "serving") -> Placement:
        ids = (f"{self._worker}/{number}" for number in itertools.count())
        placement = Placement(next(id_ for id_ in ids if id_ not in self.all), device, model, role)
        self.all[placement.id] = placement
        return placement

    def dismiss(self, placements: Sequence[Placement]) -> None:
        """Have these placements go, once their running batches have finished."""
        for placement in placements:
            placement.role, placement.must_load = "leaving", False
            if not placement.instance and self.all.get(placement.id) is placement:
                del self.all[placement.id]
        self.supervisor.close(one.instance for one in placements if one.instance)
        self.advance()

    async def remove(self, placements: Sequence[Placement]) -> None:
        self.dismiss(placements)
        await self.until(lambda: not any(one.instance for one in placements))

    def note_work(self, is_busy: bool, has_backlog: bool) -> None:
        """Record whether this worker has tasks of the queue, and whether more wait in Redis."""
        if (is_busy, has_backlog) != (self._is_busy, self._has_backlog):
            self._is_busy, self._has_backlog = is_busy, has_backlog
            self.swapper.wake(self)

    def advance(self) -> None:
        """Open the instances that may serve now, and wake all that waits for a change."""
        serving = [one.instance for one in self.all.values() if one.role != "standby"]
        for instance in self.gate.admit(list(filter(None, serving))):
            self.all[instance.id].is_new = False
            self.supervisor.open(instance)
        self.swapper.wake(self)
        self._changed.set()
        self._events.advance()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    # For the swapper

    def states(self) -> Iterable[tuple[str, InstanceState]]:
        for placement in self.all.values():
            yield placement.device, self._state(placement)

    def count_on(self, device: str) -> int:
        return sum(one.device == device for one in self.current())

    def load(self, id_: str, cpu_sharers: int) -> None:
        placement = self.all[id_]
        devices = tuple(one.device for one in self.current())
        model = placement.model
        settings = model.settings.model_copy(update={"instances": devices})
        placement.instance = Instance(id_, placement.device, settings, cpu_sharers, model.snapshot)
        self.supervisor.start(placement.instance)
        self.advance()

    def unload(self, ids: Sequence[str], is_swap: bool) -> None:
        for id_ in ids:
            self._log.info("unloading", instance=id_, reason="swap" if is_swap else "idle")
            for observer in self._observers if is_swap else ():
                observer.swapped_out(self.queue)
        self.supervisor.close(self.supervisor.instances[id_] for id_ in ids)

    def _state(self, placement: Placement) -> InstanceState:
        instance, settings = placement.instance, placement.model.settings
        state: State
        may_serve = placement.role == "serving" and not self.gate.is_refused
        if not instance:
            is_wanted = (self._has_backlog and may_serve) or not self.on_demand
            is_wanted &= placement.role != "suspended" and not placement.backs_off
            state, has_work = "unloaded", placement.must_load or is_wanted
        else:
            state = "unloading" if instance.closing else "loaded" if instance.load_s else "loading"
            has_work = may_serve and (self._is_busy or self._has_backlog)
        return InstanceState(
            # A standby waits for room on its own account, even beside the model that it replaces.
            f"{self.queue} {placement.id}" if placement.role == "standby" else self.queue,
            placement.id,
            state,
            has_work,
            instance.load_s if instance else 0,
            settings.batch_wait_timeout_ms / 1000,
            settings.idle_unload_s or math.inf,
        )

    # For the supervisor

    def _loaded(self, instance: Instance) -> None:
        placement = self.all[instance.id]
        placement.must_load, placement.error = False, None
        placement.backoff.reset()
        placement.version, placement.model.snapshot = instance.version, instance.snapshot
        instance.model_identity = placement.model.identity(instance.version)
        self.source_folders = instance.loaded.source_folders if instance.loaded else []
        for observer in self._observers:
            observer.loaded(self.queue, instance.load_s)
        self.advance()

    def _gone(self, instance: Instance, error: LoadError | None) -> None:
        placement = self.all[instance.id]
        placement.instance = None
        if placement.role == "leaving":
            del self.all[placement.id]
        elif error:
            placement.error, placement.backs_off = error, True
            if not placement.must_load:
                self._try_later(placement, error)
            placement.must_load = False
            for observer in self._observers:
                observer.load_failed(self.queue)
        self.advance()

    def _try_later(self, placement: Placement, error: LoadError) -> None:
        def allow() -> None:
            placement.backs_off = False
            self.swapper.wake(self)

        where = {"instance": placement.id, "device": placement.device}
        wait_s = placement.backoff.next_s()
        self._log.error("reload_failed", **where, reason=error.reason, next_try_in_s=wait_s)
        asyncio.get_running_loop().call_later(wait_s, allow)
