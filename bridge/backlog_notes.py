"""Tells `jitney status`, the exporter and `queue purge` where Celery's messages wait."""

import time
from collections.abc import Callable
from contextlib import suppress

from ..base.errors import QueueFull
from ..broker.celery import backlog
from ..broker.celery.backlog import BacklogNote
from ..broker.celery.lists import Lists
from ..broker.keys import Keys
from ..broker.redis.connection import Connection
from ..config import WorkerConfig
from .loops import Loop
from .servers import Servers

_EVERY_S, _AT_FIRST_S = 1.0, 0.05
_AGAIN_S = 60.0
"""A note goes with its queue, if that is deleted or Redis loses it."""


class BacklogNotes(Loop):
    """The thread that keeps each queue's note fresh. See broker/celery/backlog.py."""

    def __init__(
        self, config: WorkerConfig, servers: Servers, is_connected: Callable[[str], bool]
    ) -> None:
        super().__init__("backlog")
        own_url = config.settings.redis_url
        self._queues, self._naming = config.queues, servers.profile.naming
        self._is_connected = is_connected
        self._own = {queue: Connection(own_url, queue) for queue in config.queues}
        self._broker = Connection(servers.broker.url)
        is_own = servers.broker.url == own_url
        self._database = None if is_own else servers.broker.database_on(own_url)
        self._is_elsewhere = not is_own and self._database is None
        self._untold: set[str] = set()
        self._again_at = 0.0

    def turn(self) -> None:
        if time.monotonic() >= self._again_at:
            self._untold, self._again_at = set(self._queues), time.monotonic() + _AGAIN_S
        self.finish()
        self._stopping.wait(_AT_FIRST_S if self._untold else _EVERY_S)

    def finish(self) -> None:
        """Only a count changes, so a note without one is seldom written."""
        due = self._queues if self._is_elsewhere else [*self._untold]
        for queue in filter(self._is_connected, due):
            lists = Lists(queue, self._naming)
            counted = backlog.count(self._broker, lists) if self._is_elsewhere else None
            tasks = self._queues[queue].celery_tasks
            note = BacklogNote(self._naming, tasks, self._database, counted)
            with suppress(QueueFull):
                self._own[queue].call(backlog.publish(Keys(queue), note))
                self._untold.discard(queue)
                if not self._is_elsewhere:
                    self._own[queue].close()
