"""The bridge's threads. An outage never ends one, and a bug in one stops the worker."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future

import structlog

from ..base.errors import JitneyError, StartError, first_line
from .servers import OUTAGES

_RECONNECT_S = 0.2
log = structlog.get_logger()


class Loop(ABC):
    """Calls `turn` until it is stopped."""

    def __init__(self, part: str, **context: str) -> None:
        self._part = part
        self._log = log.bind(part=part, **context)
        self._stopping = threading.Event()
        self._trouble: str | None = None

    @abstractmethod
    def turn(self) -> None:
        """One bounded piece of work. It may raise any of OUTAGES."""

    def finish(self) -> None:  # noqa: B027 (most loops have none)
        """The last piece of work, which is given up at the first outage."""

    def stop(self) -> None:
        self._stopping.set()

    def start(self) -> asyncio.Future[None]:
        return in_thread(self._part, self._run)

    def _run(self) -> None:
        while not self._stopping.is_set():
            if not self._attempt(self.turn):
                self._stopping.wait(_RECONNECT_S)
        self._attempt(self.finish)

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except OUTAGES as error:
            reason = str(error) if isinstance(error, JitneyError) else first_line(error)
            if reason != self._trouble:
                self._log.error("celery_trouble", reason=reason)
            self._trouble = reason
            return False
        self._recovered()
        return True

    def _recovered(self) -> None:
        if self._trouble:
            self._trouble = None
            self._log.info("celery_back")


def in_thread(part: str, work: Callable[[], None]) -> asyncio.Future[None]:
    """Run work in a daemon thread, since kombu may wait for ever on a broker that is gone."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except StartError as error:
            done.set_exception(error)
        except BaseException:
            log.exception("internal_error", part=part)
            message = "the Celery bridge met an internal error; its traceback is above"
            done.set_exception(StartError(message))

    threading.Thread(target=run, name=f"jitney-celery-{part}", daemon=True).start()
    return asyncio.wrap_future(done)
