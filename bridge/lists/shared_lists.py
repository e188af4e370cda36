"""Takes one handler's messages out of lists that it shares with Celery's workers.

The messages of other tasks are only read. They stay where they are, and in their order.
"""

import time
from collections.abc import Callable

from ...broker.celery.lists import Cursor, Lists, Taken
from ...broker.redis.connection import Connection

_RESCAN_S, _RESCANNED_PER_S = 1.0, 200
"""A message can return to the front, behind the cursor. The longer the list, the rarer the look."""


class SharedLists:
    """Reads each list once from front to back, and then follows what arrives."""

    def __init__(self, lists: Lists, broker: Connection, is_ours: Callable[[Taken], bool]) -> None:
        self._lists, self._broker, self._is_ours = lists, broker, is_ours
        self._cursors = [Cursor() for _ in lists.steps]
        self._began = time.monotonic()
        self.has_more = False
        """Whether the last `take` may have left messages unread."""

    @property
    def holds_others(self) -> bool:
        """Whether the first list had messages that were left there."""
        return self._cursors[0].skipped > 0

    def take(self, mover: str, lease_s: float, limit: int) -> list[Taken] | None:
        """Set aside the handler's messages in the next page. None while another is moving."""
        self.has_more = True
        left_over = self._broker.call(self._lists.take(mover, lease_s, 0))
        if left_over is None or left_over:
            return left_over
        for step, cursor in enumerate(self._cursors):
            skipped, page = self._broker.call(self._lists.scan(step, cursor))
            self._cursors[step] = cursor._replace(skipped=skipped)
            if page:
                return self._pick(mover, lease_s, limit, step, page)
        self.has_more = False
        skipped = sum(cursor.skipped for cursor in self._cursors)
        if time.monotonic() - self._began > max(_RESCAN_S, skipped / _RESCANNED_PER_S):
            self._cursors, self._began = [Cursor() for _ in self._cursors], time.monotonic()
        return []

    def _pick(
        self, mover: str, lease_s: float, limit: int, step: int, page: list[bytes]
    ) -> list[Taken] | None:
        ours: list[bytes] = []
        start = cursor = self._cursors[step]
        for message in page:
            if not self._is_ours(Taken(step, message)):
                cursor = Cursor(cursor.skipped + 1, message)
            elif len(ours) < limit:
                ours.append(message)
            else:
                break
        pick = self._lists.pick(mover, lease_s, step, start.skipped, ours)
        taken = self._broker.call(pick) if ours else []
        if taken is not None:
            self._cursors[step] = cursor
        return taken
