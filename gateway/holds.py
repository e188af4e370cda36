"""Tells a waiting caller at once when the server behind a queue will not take its task soon.

A worker *holds* a queue, or one task, when its remote server is down or refuses requests. It
publishes that hold in Redis with its counts. The gateway reads those, and answers 429 or 503.
"""

import asyncio
import math
import time
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from ..base.errors import JitneyError
from ..base.records import LONG_WAIT_S, Hold, WorkerCounts
from ..broker.admin.discovery import QueueFinder
from ..broker.producer import UNSTARTED
from ..client import AsyncTask
from .errors import ApiError
from .http.responses import first_to_end

T = TypeVar("T")

_LOOK_EVERY_S = 0.25
_PROBE_SOON_S = 2.0
"""A caller whose task may be the next probe waits this long for it, since it may well succeed."""

_CAUSES = {
    "limited": "has reached its rate limit",
    "denied": "refuses the operator's credentials or account",
}


class Held(ApiError):
    """The queue's server takes no requests for now. The message tells a tenant nothing private."""

    def __init__(self, queue: str, hold: Hold, now: float) -> None:
        seconds = math.ceil(hold.until - now if hold.until > now else LONG_WAIT_S)
        cause = _CAUSES.get(hold.kind, "is unavailable")
        message = f"the server behind the queue {queue!r} {cause}; try again in {seconds} s"
        is_limited = hold.kind == "limited"
        status, code = (429, "rate_limited") if is_limited else (503, "server_unavailable")
        super().__init__(status, code, message, headers={"Retry-After": str(seconds)})


class HoldWatch:
    """Watches the holds of one queue's workers. All waiting callers share each read of Redis."""

    def __init__(self, queue: str, finder: QueueFinder) -> None:
        self._queue, self._finder = queue, finder
        self._workers: list[WorkerCounts] = []
        self._clock_offset = 0.0
        """The monotonic clock less Redis's."""
        self._looked_at = -math.inf

    async def unless_held(
        self, work: Coroutine[Any, Any, T], task: AsyncTask, patience_s: float | None = None
    ) -> T:
        """Await `work`, or raise Held if the task will not start within `patience_s`.

        If `patience_s` is None, Held is raised once the hold has lasted, or will last, for more
        than LONG_WAIT_S.
        """
        working = asyncio.create_task(work)
        watching = asyncio.create_task(self._until_held(task, patience_s))
        await first_to_end(working, watching)
        if working.cancelled():
            raise watching.result()
        return working.result()

    async def _until_held(self, task: AsyncTask, patience_s: float | None) -> Held:
        began_at = time.monotonic()
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            with suppress(JitneyError):  # The wait for the result reports an outage of Redis.
                await self._look()
                since, now = began_at - self._clock_offset, time.monotonic() - self._clock_offset
                for hold in self._holds_on(task, since, now):
                    if _is_long(hold, since, now, patience_s) and await task.status() in UNSTARTED:
                        return Held(self._queue, hold, now)

    async def _look(self) -> None:
        if time.monotonic() >= self._looked_at + _LOOK_EVERY_S:
            self._looked_at = time.monotonic()
            self._workers, now = await asyncio.to_thread(self._finder.workers, self._queue)
            self._clock_offset = time.monotonic() - now

    def _holds_on(self, task: AsyncTask, since: float, now: float) -> Iterator[Hold]:
        """The holds on this task itself, and the shortest on the queue if all workers have one."""

        def stops_task(hold: Hold) -> bool:
            has_chance = hold.next_try_at is not None and hold.next_try_at < now + _PROBE_SOON_S
            return hold.is_certain and (hold.refused_at >= since or not has_chance)

        own = task.id.encode(errors="surrogateescape").hex()
        holds = [one.hold for one in self._workers if one.hold and stops_task(one.hold)]
        own_holds = [one.task_holds[own] for one in self._workers if own in one.task_holds]
        is_refused_by_all = all(one.hold or own in one.task_holds for one in self._workers)
        yield from (hold for hold in own_holds if hold.is_certain or is_refused_by_all)
        if holds and len(holds) == len(self._workers):
            yield min(holds, key=lambda hold: (hold.kind == "denied", hold.until, -hold.since))


def _is_long(hold: Hold, since: float, now: float, patience_s: float | None) -> bool:
    if hold.kind == "denied":  # Only the operator can mend that.
        return True
    if patience_s is None:
        return max(hold.until - now, now - hold.since) > LONG_WAIT_S
    return hold.until > since + patience_s
