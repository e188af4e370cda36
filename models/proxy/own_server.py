"""A server that lives and dies with its instance.

It joins the instance's process group, which is killed however the instance or its worker ends.
"""

import asyncio
import http.client
import math
import os
import signal
import subprocess
import time
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress

import structlog

from ...base.errors import StartError
from ...base.host.orphans import kill_group_when_orphaned
from ...config import QueueSettings
from ..remote.connections import CONNECT_S
from .command import HOST, device_variables, read_command, reserve_port

log = structlog.get_logger()

_POLL_S = 0.2
_STOP_S = 3.0
"""The time from SIGTERM to SIGKILL. The worker kills a stopping instance after 5 s."""
_REPORT_S = 1.0
"""The time in which the requests that a death has cut off end as such, and so cost no attempt."""


class ServerLost(Exception):
    """It ends the instance, whose replacement starts another server."""


class OwnServer:
    """Runs the operator's command. With no worker, as in `jitney try`, it has its own group."""

    def __init__(
        self, command: object, device: str, settings: QueueSettings, has_worker: bool
    ) -> None:
        self._port, reservation = reserve_port()
        weakref.finalize(self, reservation.close)
        self._words = read_command(command, self._port)
        self._environment = os.environ | device_variables(device)
        self._settings = settings
        self._has_worker = has_worker
        self._process: subprocess.Popen[bytes] | None = None
        self._group = ExitStack()
        self._down_since = self._failing_since = math.inf
        self.url = f"http://{HOST}:{self._port}/v1"

    def start(self) -> subprocess.Popen[bytes]:
        """Return once the server has loaded its model. Raises StartError if it does not."""
        if self._process:
            return self._process
        try:
            self._process = process = subprocess.Popen(
                self._words,
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output may hold a command's results.
                env=self._environment,
                start_new_session=not self._has_worker,
            )
        except OSError as error:
            raise StartError(f"proxy's command cannot be run: {error}") from None
        try:
            if not self._has_worker:
                self._group.enter_context(kill_group_when_orphaned(process.pid))
            self._await_load(process)
        except BaseException:
            self._stop(process)
            raise
        return process

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """The server ends with the block, and the block ends in ServerLost if the server does."""
        process = self.start()
        try:
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(self._watch(process))
                yield
                watching.cancel()
        finally:
            self._stop(process)

    def noting(self, tell: Callable[[str], None]) -> Callable[[str], None]:
        """Wraps the `tell` of `Remote.connect`, to learn how long the server has not answered."""

        def note(why_down: str) -> None:
            self._down_since = time.monotonic() if why_down else math.inf
            tell(why_down)

        return note

    def note_work(self, works: bool) -> None:
        """Whether it has served a request, or has failed even a trivial one.

        A server's engine can be stuck while its HTTP front end still lists its models.
        """
        self._failing_since = math.inf if works else min(self._failing_since, time.monotonic())

    def _await_load(self, process: subprocess.Popen[bytes]) -> None:
        limit = self._settings.load_timeout_s
        deadline = time.monotonic() + limit
        # A server may list its models while it loads, or may have no /health.
        while not all(map(self._answers, ("/health", "/v1/models"))):
            if (code := process.poll()) is not None:
                # That signal is how the kernel ends a process when the host's memory runs out.
                raise StartError(
                    f"proxy's server {_ending(code)} before it answered; the log has its output. "
                    f"It must stay in the foreground, and listen on {HOST} alone"
                ) from (MemoryError() if code == -signal.SIGKILL else None)
            if time.monotonic() > deadline:
                raise StartError(f"proxy's server did not answer within load_timeout_s = {limit:g}")
            time.sleep(_POLL_S)

    def _answers(self, path: str) -> bool:
        connection = http.client.HTTPConnection(HOST, self._port, timeout=CONNECT_S)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", path)
            with connection.getresponse() as response:
                return response.status != http.HTTPStatus.SERVICE_UNAVAILABLE
        return False

    async def _watch(self, process: subprocess.Popen[bytes]) -> None:
        while (code := process.poll()) is None:
            hung_since = min(self._down_since, self._failing_since)
            if time.monotonic() - hung_since > self._settings.batch_timeout_s:
                log.warning("server_hung", batch_timeout_s=self._settings.batch_timeout_s)
                process.kill()
            await asyncio.sleep(_POLL_S)
        log.warning("server_lost", how=_ending(code))
        await asyncio.sleep(_REPORT_S)
        raise ServerLost(f"proxy's server {_ending(code)}")

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        """It waits, so that the next model finds the device's memory free."""
        with self._group, suppress(subprocess.TimeoutExpired):
            process.terminate()
            process.wait(_STOP_S)
        process.kill()
        process.wait()
        self._process = None
        self._down_since = self._failing_since = math.inf


def _ending(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
