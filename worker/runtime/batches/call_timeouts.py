"""Ends a call of an async handler that hangs, so that the instance's other calls go on."""

import asyncio
import math
import time
from collections.abc import Callable

from ....base.records import Failure


class CallTimeouts:
    """Times the steps of one instance's async calls against `batch_timeout_s`.

    A hang may also mean that the handler is broken, as by a lock that is never released. So if a
    call hangs after another has, and none has returned in between, it is left alone. The worker
    then replaces the instance. A call with several tasks is never left alone or counted, since its
    hung input is bound to hang again by itself. Nor is the next call of its batch left alone: that
    may have the hung input, and the others have yet to show whether the handler works.
    """

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._hung_at = math.inf
        """When a call with one task was first ended, if none has returned since."""

    @property
    def failure(self) -> Failure:
        """For a task whose call has hung with no other task in it."""
        limit = f"batch_timeout_s = {self._limit_s:g}"
        message = f"this task timed out: the handler did not return within {limit}"
        return Failure("error", "crashed", message, retry=True, delay_s=0.0)

    def start(
        self, end_call: Callable[[], None], is_alone: bool, follows_split: bool
    ) -> asyncio.TimerHandle:
        """Begin to time a step. The caller cancels the timer when the step ends."""
        began_at = time.monotonic()

        def expire() -> None:
            if began_at < self._hung_at or not is_alone or follows_split:
                if is_alone:
                    self._hung_at = min(self._hung_at, time.monotonic())
                end_call()

        return asyncio.get_running_loop().call_later(self._limit_s, expire)

    def returned(self) -> None:
        self._hung_at = math.inf
