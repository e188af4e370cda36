"""Keeps one queue's instances alive, from their load until they are closed.

An instance that dies is replaced at once, under the same id. One whose load fails is gone.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import structlog

from ...base.engine import Report
from ...base.host.cpus import thread_variables
from ...base.records import Failure
from ...config import QueueSettings, Settings
from ..messages import FromInstance, Load, LoadFailed, Poisoned, Ready, Snapshot
from .leak_watch import LeakWatch
from .process import InstanceProcess

_CANCEL_GRACE_S = 2.0
"""An async instance cancels a hung call by itself. If that takes longer than this, it is killed."""


class LoadError(NamedTuple):
    """Why an instance could not load its handler."""

    reason: str
    out_of_memory: bool


@dataclass(eq=False)
class Instance:
    """One copy of a handler on one device. It keeps its id when its process is replaced."""

    id: str
    device: str
    settings: QueueSettings
    cpu_sharers: int
    """How many instances split the worker's CPUs with it, itself included."""
    snapshot: Snapshot | None = None
    """The files from the Hub that its next process is to load."""
    process: InstanceProcess = field(init=False)
    loaded: Ready | None = None
    """What its current process said once it had loaded the handler."""
    load_s: float = 0.0
    """How long its last load took, or 0 before the first."""
    version: str = ""
    model_identity: str = ""
    ready: bool = False
    """It has loaded, and has been opened for tasks."""
    closing: bool = False
    failure: LoadFailed | Poisoned | None = None
    """What its current process said before it gave up."""
    leaks: LeakWatch = field(default_factory=LeakWatch)

    @property
    def serves(self) -> bool:
        return self.ready and not self.unavailable

    @property
    def unavailable(self) -> str:
        """Why it cannot run tasks now although it has loaded, or "" if it can."""
        return self.loaded.unavailable if self.loaded else ""


class InstanceEvents(Protocol):
    """What a supervisor tells the dispatcher. It calls `advance` after closing instances."""

    def instance_ready(self, instance: Instance) -> None: ...
    def instance_reported(self, instance: Instance, report: Report) -> None: ...
    def instance_closing(self, instance: Instance) -> None: ...
    def instance_exited(self, instance: Instance, cause: Failure) -> None: ...
    def instance_not_loaded(self, instance: Instance) -> None: ...
    def advance(self) -> None: ...


class Supervisor:
    """Runs the processes of one queue's instances. `Placements` decides which ones exist."""

    def __init__(
        self,
        queue: str,
        settings: Settings,
        events: InstanceEvents,
        background: asyncio.TaskGroup,
        on_loaded: Callable[[Instance], None],
        on_gone: Callable[[Instance, LoadError | None], None],
    ) -> None:
        self._queue = queue
        self._settings = settings
        self._events = events
        self._background = background
        self._on_loaded = on_loaded
        self._on_gone = on_gone
        self._log = structlog.get_logger().bind(queue=queue)
        self.instances: dict[str, Instance] = {}

    def start(self, instance: Instance) -> None:
        self._new_process(instance)
        self.instances[instance.id] = instance
        self._background.create_task(self._keep(instance))

    def open(self, instance: Instance) -> None:
        """Let an instance that has loaded take tasks."""
        log = self._log.bind(instance=instance.id)
        if instance.unavailable:
            log.warning("instance_unavailable", reason=instance.unavailable)
        else:
            version = {"model_version": instance.version} if instance.version else {}
            log.info("instance_ready", device=instance.device, **version)
        instance.ready = True
        self._events.instance_ready(instance)

    def close(self, instances: Iterable[Instance]) -> None:
        """Have these instances finish their running batches, and end."""
        # Mark them all first. Otherwise the tasks of one would move to the next that is to close.
        closing = [instance for instance in instances if not instance.closing]
        for instance in closing:
            instance.closing = True
        for instance in closing:
            if instance.ready:
                self._events.instance_closing(instance)
            elif instance.loaded:
                instance.process.stop()
            else:
                instance.process.kill()
        self._events.advance()

    def interrupt(self) -> None:
        """End the running batches now, while stopping. Their tasks do not spend an attempt."""
        for instance in self.instances.values():
            instance.process.interrupt()

    def _new_process(self, instance: Instance) -> None:
        instance.failure = None
        instance.leaks.restarted()
        instance.process = InstanceProcess(
            instance.settings.batch_timeout_s, partial(self._on_message, instance, time.monotonic())
        )

    async def _keep(self, instance: Instance) -> None:
        """Run an instance's process, and start a new one whenever it dies after it was ready."""
        log = self._log.bind(instance=instance.id, device=instance.device)
        while True:
            ending = await self._run(instance)
            said, was_ready = instance.failure, instance.ready
            instance.loaded, instance.ready = None, False
            if was_ready:
                self._events.instance_exited(instance, self._cause(instance, ending))
            else:
                self._events.instance_not_loaded(instance)
            if instance.closing or not was_ready:
                break
            if instance.leaks.leaked:
                log.warning("instance_replaced", reason="a task ran out of memory alone")
            else:
                poisoned = said.failure.error_type if isinstance(said, Poisoned) else None
                timed_out = instance.process.timed_out
                log.warning("instance_lost", how=ending, timed_out=timed_out, error_type=poisoned)
            self._new_process(instance)

        if isinstance(said, LoadFailed):
            log.debug("load_traceback", traceback=said.traceback)
        del self.instances[instance.id]
        self._on_gone(instance, None if instance.closing else _load_error(instance, ending))

    async def _run(self, instance: Instance) -> str:
        def check_load() -> None:
            if not instance.loaded:
                instance.process.time_out()

        logs = self._settings.log_level, self._settings.log_format
        load = Load.of(instance.settings, instance.device, *logs)
        load.queue = self._queue
        load.snapshot = instance.snapshot
        timer = asyncio.get_running_loop().call_later(instance.settings.load_timeout_s, check_load)
        try:
            return await instance.process.run(load, _environment(instance))
        finally:
            timer.cancel()

    def _on_message(self, instance: Instance, began: float, message: FromInstance) -> None:
        if isinstance(message, Report):
            if not instance.leaks.leaked:
                self._events.instance_reported(instance, message)
        elif not isinstance(message, Ready):
            instance.failure = message
            if isinstance(message, LoadFailed):
                instance.process.stop()  # A thread of the handler may keep it from exiting.
        elif instance.closing:
            return
        elif instance.loaded:  # Its availability has changed.
            instance.loaded = message
            if instance.ready:
                self.open(instance)
        else:
            for warning in message.warnings:
                self._log.warning("handler_warning", instance=instance.id, warning=warning)
            instance.loaded, instance.version = message, message.model_version
            if message.is_async:
                instance.process.step_timeout_s += _CANCEL_GRACE_S
            instance.snapshot = message.snapshot
            instance.load_s = time.monotonic() - began
            self._on_loaded(instance)

    def _cause(self, instance: Instance, ending: str) -> Failure:
        if isinstance(instance.failure, Poisoned):
            return instance.failure.failure
        if instance.process.timed_out:
            limit = instance.settings.batch_timeout_s
            ending = f"timed out: the handler did not return within batch_timeout_s = {limit:g}"
        return Failure("error", "crashed", f"the instance that ran this task {ending}")


def _load_error(instance: Instance, ending: str) -> LoadError:
    handler, limit = instance.settings.handler, instance.settings.load_timeout_s
    if isinstance(instance.failure, LoadFailed):
        return LoadError(instance.failure.reason, instance.failure.out_of_memory)
    if instance.process.timed_out:
        reason = (
            f"the handler {handler} did not load within load_timeout_s = {limit:g}; "
            "raise that if the load is slow and not stuck"
        )
        return LoadError(reason, False)
    # That signal is how the kernel ends a process when the host's memory runs out.
    return LoadError(f"the instance {ending} while it loaded {handler}", "SIGKILL" in ending)


def _environment(instance: Instance) -> dict[str, str]:
    defaults = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
    return defaults | thread_variables(instance.cpu_sharers, os.environ) | dict(os.environ)
