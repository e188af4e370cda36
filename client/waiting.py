"""A caller's wait for the next of many outputs, which may have a timeout."""

import math
import time

from .core.session import Session


class Wait:
    """Times each wait for the next chunk or output, and has the reason for a long one logged.

    The clock starts when it is first read, so the time that the caller spends on an output is free.
    """

    def __init__(self, session: Session, timeout: float | None) -> None:
        self._session = session
        self._timeout = timeout
        self._began: float | None = None

    def restart(self) -> None:
        """What was awaited has come."""
        self._began = None

    def left_s(self, at_most: float = math.inf) -> float:
        if self._began is None:
            self._began = time.monotonic()
        if self._timeout is None:
            return at_most
        return min(at_most, max(0, self._began + self._timeout - time.monotonic()))

    async def check(self, lack: str, task_id: bytes = b"", progress: str = "") -> None:
        """Call this when a look has found nothing. `lack` begins the message of a timeout."""
        if not self.left_s():
            raise await self.timed_out(lack, task_id, progress)
        self._session.diagnosis.log_obstacle(self._began or 0, task_id)

    async def timed_out(self, lack: str, task_id: bytes = b"", progress: str = "") -> TimeoutError:
        why = await self._session.why_no_result(task_id)
        return TimeoutError(f"{lack} after {self._timeout} s{progress}{why}")
