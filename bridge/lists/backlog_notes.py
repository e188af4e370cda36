"""Tells `jitney status`, the exporter and `queue purge` where Celery's messages wait."""

import time
from collections.abc import Callable
from contextlib import suppress

from ...base.errors import QueueFull
from ...broker.celery import backlog
from ...broker.celery.backlog import BacklogNote
from ...broker.celery.lists import Lists
from ...broker.keys import Keys
from ...config import WorkerConfig
from ..loops import Loop
from ..servers import Servers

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
        self._own = {queue: servers.own[queue] for queue in config.queues}
        self._broker = servers.broker.connection
        is_own = servers.broker.url == own_url
        self._database = None if is_own else servers.broker.database_on(own_url)
        self._is_elsewhere = not is_own and self._database is None
        self._lists = {queue: Lists(queue, self._naming) for queue in config.queues}
        self._told: dict[str, int | None] = {}
        """The count in each note that has been written lately."""
        self._again_at = 0.0

    def turn(self) -> None:
        if time.monotonic() >= self._again_at:
            self._told, self._again_at = {}, time.monotonic() + _AGAIN_S
        self.finish()
        self._stopping.wait(_AT_FIRST_S if len(self._told) < len(self._queues) else _EVERY_S)

    def finish(self) -> None:
        """Only a count changes, so a note without one, or of empty lists, is seldom written."""
        counts: dict[str, int] = {}
        if self._is_elsewhere:
            counted = backlog.count(self._broker, [*self._lists.values()])
            counts = dict(zip(self._lists, counted, strict=True))
        for queue, settings in self._queues.items():
            count = counts.get(queue)
            if (count or self._told.get(queue, -1) != count) and self._is_connected(queue):
                note = BacklogNote(self._naming, settings.celery_tasks, self._database, count)
                with suppress(QueueFull):
                    self._own[queue].call(backlog.publish(Keys(queue), note))
                    self._told[queue] = count
