"""What an operator does to the tasks of a queue that have not ended: list them, and purge them.

Each works a page at a time, and goes no further than the tasks that were there when it began.
"""

import heapq
import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from ..base.errors import JitneyError
from ..config import ClientSettings
from .keys import Keys
from .producer import await_recalls
from .redis.calls import Argument, Call, T, command, pages, scan_all
from .redis.connection import Connection
from .redis.scripts import script

_INBOX, _PARKED, _LINE = "tasks", "parked", "line"
_STREAMS: dict[str, tuple[str, ...]] = {"running": (_LINE,), "delayed": (_PARKED, _INBOX)}
_STREAMS |= dict.fromkeys(["", "waiting"], (_LINE, _PARKED, _INBOX))
"""Where the tasks of each status can be."""
_PRIORITIES = ("high", "normal", "low")
_REFUSALS = {
    b"served": "a worker serves it; stop its workers first",
    b"tasks": "tasks keep coming; stop its producers first",
    b"deliveries": "its results wait for room in another queue; serve or purge that one first",
}


class ListedTask(NamedTuple):
    """A task that has not ended."""

    id: bytes
    status: str
    tenant: bytes
    priority: str
    since_ms: int
    age_s: float | None
    """None for a Celery message, which does not say when it was sent."""
    codec: str
    input: bytes | None
    """None unless it was asked for."""


class _Cursor(msgspec.Struct):
    """The part of a stream that is left to read. Its end is empty until Redis has told it."""

    stream: str
    after: bytes = b"0-0"
    last: bytes = b""


class UnendedTasks:
    """The tasks in one queue's inbox, among its parked tasks, and in its line.

    Where a method takes a `tenant`, None stands for all, and b"" for the tasks that have none.
    """

    def __init__(self, settings: ClientSettings, queue: str) -> None:
        self._keys = Keys(queue)
        self._connection = Connection(settings.redis_url, queue)
        self._retry_s = settings.redis_retry_s

    def close(self) -> None:
        self._connection.close()

    def oldest_first(
        self, tenant: bytes | None = None, status: str = "", with_inputs: bool = False
    ) -> Iterator[ListedTask]:
        """A task that moves on while the pages are read may be missed, or listed twice."""
        now_ms = 0

        def read(stream: str) -> Iterator[ListedTask]:
            nonlocal now_ms
            for page in self._pages(
                "admin/list", _Cursor(stream), tenant, status, int(with_inputs)
            ):
                for task_id, found, owner, level, since_ms, read_ms, codec, payload in page:
                    now_ms = now_ms or read_ms  # All ages are of one moment, so they are in order.
                    shown = task_id, found.decode(), owner, _PRIORITIES[level], since_ms
                    age_s = max(0, now_ms - since_ms) / 1000
                    yield ListedTask(*shown, age_s, codec.decode(), payload)

        return heapq.merge(*map(read, _STREAMS[status]), key=attrgetter("since_ms"))

    def options(self, task_id: bytes) -> dict[str, Any] | None:
        """None once the task has ended, since Redis then keeps only its result."""
        text: bytes | None = self._call(script("admin/options", self._keys, (task_id,)))
        options = msgspec.json.decode(text.decode(errors="replace")) if text else {}
        return dict(sorted(options.items())) or None

    def purge(self, tenant: bytes | None = None) -> int:
        """Cancel the tasks that have not started, and return how many there were."""
        count, recalls, line = 0, [], _Cursor(_LINE)
        # In the order in which tasks move, so that none slips behind the purge. Rows that leave
        # their pack meanwhile go to the line's end, so what has joined that is purged too.
        for cursor in (_Cursor(_INBOX), _Cursor(_PARKED), line, line):
            cursor.last = b""
            for cancelled, held in self._pages("admin/purge", cursor, tenant):
                count += cancelled
                recalls += held
        await_recalls((command("SISMEMBER", *recall) for recall in recalls), self._call)
        return count

    def delete_queue(self) -> None:
        """Delete every key of the queue. It must have been purged, and have no live worker."""
        keys = self._keys
        # Last and together, since the state says that the line has its consumer group.
        last = [keys.state.encode(), keys.inbox.encode(), (keys.prefix + _LINE).encode()]
        options = "MATCH", re.sub(r"([*?[\]\\])", r"\\\1", keys.prefix) + "*", "COUNT", 1000
        for found in scan_all(lambda at: self._call(command("SCAN", at, *options))):
            for page in pages([key for key in found if key not in last], len):
                self._delete(*page)
        self._delete(*last)

    def _delete(self, *keys: bytes) -> None:
        refusal: bytes | None = self._call(script("admin/delete", self._keys, keys))
        if refusal:
            raise JitneyError(f"the queue {self._keys.queue!r} stays: {_REFUSALS[refusal]}")

    def _pages(
        self, name: str, cursor: _Cursor, tenant: bytes | None, *more: Argument
    ) -> Iterator[Any]:
        """The answers of a script that includes lua/lib/paging.lua, up to the cursor's end."""
        wanted = int(tenant is not None), tenant or b""
        while cursor.after != cursor.last:
            args = (cursor.stream, cursor.after, cursor.last, *wanted, *more)
            reply: list[Any] = self._call(script(name, self._keys, args))
            cursor.after, cursor.last, answer = reply
            yield answer

    def _call(self, call: Call[T]) -> T:
        return self._connection.call(call, self._retry_s)
