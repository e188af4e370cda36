"""Migrates each queue of an older key layout that a worker meets. Its models load meanwhile."""

import threading
import time

import structlog

from ..base.errors import JitneyError
from ..broker import migrations
from ..config import Settings

log = structlog.get_logger()

_PAUSE_AFTER_ERROR_S = 5


class Migrator:
    """Runs each migration in a thread. It is safe to kill, so the worker's exit does not wait."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads: dict[str, threading.Thread] = {}

    def request(self, queue: str) -> None:
        """Migrate a queue and its neighbours, unless that is under way. Any thread may ask."""
        thread = threading.Thread(target=self._migrate, args=[queue], daemon=True)
        if self._threads.setdefault(queue, thread) is thread:
            thread.start()

    def _migrate(self, queue: str) -> None:
        try:
            for progress in migrations.migrate(self._settings, [queue]):
                if progress.state == "waiting":
                    log.warning("migration_waits", queue=progress.queue, reason=progress.reason)
                else:
                    log.info(progress.state, queue=progress.queue)
        except JitneyError as error:
            log.error("migration_failed", queue=queue, reason=str(error))
            time.sleep(_PAUSE_AFTER_ERROR_S)  # Whoever has met the queue will ask again.
        finally:
            del self._threads[queue]
