"""The queues' figures with no worker running, so that a fleet can scale from zero."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import structlog
from prometheus_client import Metric

from ..base.errors import JitneyError
from ..broker.admin.discovery import find_queues
from ..broker.admin.queue_admin import QueueAdmin
from ..broker.redis.connection import Connection
from ..broker.redis.server_check import check_server
from ..broker.redis.url import RedisUrl
from ..config import ClientSettings
from .queues import consumer_counts, queue_metrics, read_figures

_SCAN_SHARE = 0.01
"""The part of Redis's time that looking for new queues may take."""
_MAX_QUEUES = 1000
"""Each queue keeps a connection and a dozen series, and a plain XADD can make one."""


class Exporter:
    """Reads queues' figures at each scrape: the named ones always, and others once they exist."""

    def __init__(self, settings: ClientSettings, queues: Sequence[str]) -> None:
        if settings.celery_broker_url:  # A bad one must stop the start, not hide each queue.
            RedisUrl(settings.celery_broker_url, "celery_broker_url")
        self._settings = settings
        self._connection = Connection(settings.redis_url)
        self._admins = {queue: QueueAdmin(settings, queue, patient=False) for queue in queues}
        self._named = set(queues)
        self._left_out = 0
        self._reasons: dict[str, str] = {}
        """Why each queue could not be read at the last scrape. Only a change is logged."""
        self._lock = threading.Lock()
        self._scan_at = 0.0

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            self._discover()
            queues, (figures, reasons) = list(self._admins), read_figures(self._admins)
            for queue, reason in reasons.items() - self._reasons.items():
                structlog.get_logger().warning("queue_unreadable", queue=queue, reason=reason)
            self._reasons = reasons
        yield from queue_metrics(queues, figures)
        yield consumer_counts({name: [*known.workers.values()] for name, known in figures.items()})

    def why_not_alive(self) -> str:
        return ""

    def why_not_ready(self) -> str:
        try:
            check_server(self._connection, allow_volatile=True)
        except JitneyError as error:
            return str(error)
        return ""

    def _discover(self) -> None:
        began = time.monotonic()
        if began < self._scan_at:
            return
        with suppress(JitneyError):
            found = find_queues(self._settings.redis_url)
            new = [queue for queue in found if queue not in self._admins]
            if len(self._admins) + len(new) > _MAX_QUEUES:  # Deleted ones give up their places.
                for queue in self._admins.keys() - self._named - set(found):
                    self._admins.pop(queue).close()
            room = max(0, _MAX_QUEUES - len(self._admins))
            for queue in new[:room]:
                self._admins[queue] = QueueAdmin(self._settings, queue, patient=False)
            if (left_out := len(new) - room) > self._left_out:
                self._left_out, advice = left_out, "name the queues that must be exported"
                structlog.get_logger().warning("queues_left_out", count=left_out, advice=advice)
            self._scan_at = began + (time.monotonic() - began) / _SCAN_SHARE
