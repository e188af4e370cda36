"""Finds out why a result has not come, for the message of a timeout and for the caller's log."""

import logging
import math
import time
from contextlib import suppress
from functools import partial

from ...base.errors import JitneyError
from ...base.records import WorkerCounts
from ..drivers import Driver, Signal
from .stages import ChainStages

log = logging.getLogger("jitney")

_ASK_EVERY_S, _ASK_WAIT_S = 0.25, 0.5
_LOG_AFTER_S = 1.0
_LOADING = "is still loading"


class Diagnosis:
    """Asks Redis what keeps a queue from being served, in the background, and keeps the answer.

    So a caller that polls with short timeouts does not ask each time, nor wait out an outage.
    """

    def __init__(self, stages: ChainStages, driver: Driver, logs: bool) -> None:
        self._stages, self._driver = stages, driver
        self._last = "", -math.inf
        """The last answer, and its time."""
        self._look_again_at = -math.inf if logs else math.inf
        self._logged: set[str] = set()

    async def why_no_result(self, task_id: bytes) -> str:
        """A colon and the obstacle, or nothing."""
        if time.monotonic() > self._last[1] + _ASK_EVERY_S:
            self._last = "", time.monotonic()
            answered = self._driver.signal()
            self._driver.start("workers", partial(self._ask, task_id, answered))
            await answered.wait(_ASK_WAIT_S)
        return self._last[0] and f": {self._last[0]}"

    def log_obstacle(self, since: float, task_id: bytes) -> None:
        """If the wait that began at `since` is long, log each obstacle once. It does not block."""
        now = time.monotonic()
        if now > max(since + _LOG_AFTER_S, self._look_again_at) and not log.disabled:
            self._look_again_at = now + _LOG_AFTER_S
            self._driver.start("workers", partial(self._log, task_id))

    async def obstacle_of(self, queue: str) -> str:
        """What keeps that queue from being served, or nothing. Nothing too if Redis fails."""
        with suppress(JitneyError):
            return _obstacle_in(queue, *await self._stages.workers_of(queue))
        return ""

    async def _ask(self, task_id: bytes, answered: Signal) -> None:
        try:
            obstacle = await self._obstacle(task_id)
        except JitneyError as error:
            obstacle = str(error)
        self._last = obstacle, time.monotonic()
        answered.set()

    async def _log(self, task_id: bytes) -> None:
        with suppress(JitneyError):  # The caller learns of an outage by itself.
            if (obstacle := await self._obstacle(task_id)) and obstacle not in self._logged:
                self._logged.add(obstacle)
                level = logging.INFO if obstacle.endswith(_LOADING) else logging.WARNING
                log.log(level, "jitney is waiting, since %s", obstacle)

    async def _obstacle(self, task_id: bytes) -> str:
        return _obstacle_in(*await self._stages.workers(task_id))


def _obstacle_in(queue: str, workers: list[WorkerCounts], is_paused: bool) -> str:
    if is_paused:
        return f"the queue {queue!r} is paused"
    if not workers:
        return f"no worker serves the queue {queue!r}"
    if (hold := workers[0].hold) and all(worker.hold for worker in workers):
        return f"the queue {queue!r} is held: {hold.reason}"
    if any(worker.instances for worker in workers):
        return ""
    fault = next(filter(None, (worker.error for worker in workers)), "")
    state = f"cannot serve: {fault}" if fault else _LOADING
    return f"the handler of the queue {queue!r} {state}"
