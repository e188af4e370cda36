"""The bridge from start to exit.

It stops in the order that leaves nothing behind: no more messages once the worker drains, then
the last results, then the last task events, and only then worker-offline, since Flower takes
any later event for a sign of life.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import structlog
from celery import Celery

from ..base.engine import Report
from ..base.records import Ending
from ..broker.celery.results import Reply
from ..broker.redis.connection import Connections
from ..broker.redis.errors import RedisNotReady
from ..config import WorkerConfig
from ..scheduler import Batch
from ..worker.observer import Observer, RunningWorker
from .app.process import AppProcess
from .app_profile import AppProfile, read_profile
from .delivery import Delivery
from .flower.commands import commands
from .flower.events import HEARTBEAT_S, Events
from .flower.inspection import Inspection, Tally
from .flower.mailbox import Mailbox
from .flower.task_events import TaskEvents
from .intake import Intake
from .lists.backlog_notes import BacklogNotes
from .logs import silence_celery
from .loops import Loop, in_thread
from .messages import Message
from .servers import Server, Servers
from .task_names import choose_names
from .watch import Watch

log = structlog.get_logger()

_ASK_AGAIN_S = 0.2
_VARIABLES = {
    "CELERY_BROKER_URL": "celery_broker_url",
    "CELERY_RESULT_BACKEND": "celery_result_backend",
}


class Bridge(Observer):
    """Makes a worker serve Celery's messages, and show in Flower."""

    def __init__(self, config: WorkerConfig) -> None:
        """Raises StartError if Celery could not be served with these settings."""
        settings = config.settings
        self._config = config
        silence_celery()
        for setting in _VARIABLES.values():
            if url := getattr(settings, setting):
                Server(setting, url, settings.redis_url)  # A bad one need not wait for the app.
        if not settings.celery_app:
            self._follow(read_profile(Celery(set_as_current=False, fixups=[]), settings))
        self._hostname = settings.name if "@" in settings.name else f"jitney@{settings.name}"
        self._events = Events(cache(lambda: self._servers.app()), self._hostname)
        self._tallies = {queue: Tally() for queue in config.queues}
        own = Connections(settings.redis_url)
        told = config.queues if settings.celery_task_events else ()
        self._task_events = {
            queue: TaskEvents(queue, config, self._events, own[queue]) for queue in told
        }

    async def run(self, worker: RunningWorker) -> None:
        if not self._config.settings.celery_app:
            await self._serve(worker, None)
            return
        with contextlib.closing(AppProcess(self._config)) as app_process:
            if await _before_draining(worker, "app", lambda: self._follow(app_process.load())):
                await self._serve(worker, app_process)
                await in_thread("app", app_process.stop)

    def _follow(self, profile: AppProfile) -> None:
        """Take from the app whatever the settings leave open. Raises StartError."""
        self._servers = Servers(self._config.settings, profile)
        queues = self._config.queues
        self._names = {queue: choose_names(queue, queues[queue], profile) for queue in queues}

    async def _serve(self, worker: RunningWorker, app_process: AppProcess | None) -> None:
        if not await _before_draining(worker, "check", self._check_servers):
            return
        config, servers, hostname = self._config, self._servers, self._hostname
        for_messages = Watch("intake", servers.broker.connection, len(config.queues))
        for_results = Watch("delivery", servers.own[""], len(config.queues))
        loops: list[Loop] = []
        for queue, names in self._names.items():
            is_open, delivered = partial(_is_open, worker, queue), partial(self._delivered, queue)
            loops += (
                Intake(queue, config, servers, for_messages, names, is_open, self._received),
                Delivery(queue, config, servers, for_results, hostname, delivered, app_process),
            )
        notes = BacklogNotes(config, servers, lambda queue: worker.queues[queue].connected)
        loops += notes, for_messages, for_results  # A watch stops last, and wakes all that sleep.
        inspection = Inspection(worker, self._hostname, servers, self._tallies)
        heartbeat = partial(self._announce, worker, "heartbeat")
        mailbox = Mailbox(servers.app(), self._hostname, commands(worker, inspection, heartbeat))

        self._announce(worker, "online")
        moving = []
        for loop in loops:
            moving.append(loop.start())
            await asyncio.sleep(0)  # Thousands take seconds to start, and heartbeats must go on.
        sending, listening = self._events.start(), mailbox.start()
        for thread in (*moving, sending, listening):
            # One that ends of itself has met a bug, which is raised when it is awaited.
            thread.add_done_callback(lambda _: worker.draining.set())
        log.info(
            "celery_ready",
            hostname=hostname,
            broker=servers.broker.shown,
            backend=servers.backend.shown,
        )

        while not worker.drained.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(worker.drained.wait(), HEARTBEAT_S)
            heartbeat()  # From the loop, so that a worker whose loop is stuck shows as offline.
            for queue, told in self._task_events.items():
                told.still_running(worker.queues[queue].running())

        for loop in (mailbox, *loops):
            loop.stop()
        await asyncio.wait(moving)
        self._announce(worker, "offline")
        self._events.stop()
        await asyncio.gather(*moving, sending)
        if not listening.cancel():
            listening.result()

    def started(self, queue: str, batch: Batch) -> None:
        if self._task_events:
            self._task_events[queue].started([*batch.tasks.values()])

    def stepped(self, queue: str, instance: str, report: Report) -> None:
        if report.batch_size and report.run_s:
            tally = self._tallies[queue]
            tally.batches += 1
            tally.sizes += report.batch_size
            tally.run_s += report.run_s

    def published(self, queue: str, endings: Sequence[Ending]) -> None:
        self._tallies[queue].results += len(endings)
        if self._task_events:
            self._task_events[queue].published(endings)

    def _received(self, queue: str, messages: list[Message], at: float) -> None:
        if self._task_events:
            self._task_events[queue].received(messages, at)

    def _delivered(self, queue: str, replies: list[Reply]) -> None:
        if self._task_events:
            self._task_events[queue].delivered(replies)

    def _announce(self, worker: RunningWorker, kind: str) -> None:
        active = sum(len(served.running()) for served in worker.queues.values())
        self._events.announce(kind, active, sum(one.results for one in self._tallies.values()))

    def _check_servers(self) -> None:
        """Hold both to the rule for redis_url, since accepted work waits in both.

        The broker has the messages. The backend has the only copy of a delivered result, and the
        count that sends a chord's body. The constructor is too early for this, since the embedded
        Redis starts after it.
        """
        settings, servers = self._config.settings, (self._servers.broker, self._servers.backend)
        checked = {settings.redis_url}
        for (variable, setting), server in zip(_VARIABLES.items(), servers, strict=True):
            if server.url not in checked:
                _check_when_ready(server, settings.allow_volatile_redis)
            checked.add(server.url)
            if getattr(settings, setting) and os.environ.get(variable, server.url) != server.url:
                log.warning("variable_ignored", variable=variable, use=setting, using=server.shown)


def _check_when_ready(server: Server, allow_volatile: bool) -> None:
    reason = None
    while True:
        try:
            if warning := server.check(allow_volatile):
                log.warning(**warning, setting=server.setting)
            return
        except RedisNotReady as error:
            if str(error) != reason:
                log.error("celery_trouble", part="check", reason=(reason := str(error)))
            time.sleep(_ASK_AGAIN_S)


async def _before_draining(worker: RunningWorker, part: str, work: Callable[[], None]) -> bool:
    """Whether the work was done. A worker that is told to stop does not wait for it."""
    working = in_thread(part, work)
    draining: asyncio.Future[Any] = asyncio.ensure_future(worker.draining.wait())
    await asyncio.wait([working, draining], return_when=asyncio.FIRST_COMPLETED)
    draining.cancel()
    if working.cancel():
        return False
    working.result()
    return True


def _is_open(worker: RunningWorker, queue: str) -> bool:
    """Whether to admit messages. That needs the limits, which a first heartbeat publishes."""
    served = worker.queues[queue]
    return served.connected and not (served.paused or worker.draining.is_set())
