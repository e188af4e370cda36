"""An instance's end of the sockets to its worker.

A thread receives, so that the next batch's inputs arrive while the device works on this one.
"""

import asyncio
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from ...base.engine import EngineTask, Report
from ...base.host import devices
from ...base.records import Failure
from .. import messages
from ..messages import CLAIM, LENGTH, Abort, Add, FromInstance, Load, Poisoned, Revoked, ToInstance

_MEASURE_EVERY_S = 1.0


class Channel:
    """The sockets to the worker, and the batches that have arrived and are not yet claimed."""

    def __init__(self, channel_fd: int, claims_fd: int) -> None:
        self._socket = socket.socket(fileno=channel_fd)
        self._claims = socket.socket(fileno=claims_fd)
        for inherited in (self._socket, self._claims):
            inherited.set_inheritable(False)
        self._reader = self._socket.makefile("rb")
        self._arrived = threading.Condition()
        self._batches: dict[int, list[EngineTask]] = {}
        self._aborted: deque[Abort] = deque()
        self._sending = threading.Lock()
        self._measure_at = 0.0
        self.on_abort: Callable[[], object] | None = None
        self.look_ahead: Callable[[list[EngineTask]], list[EngineTask]] | None = None
        load = self._receive()
        assert isinstance(load, Load)
        self.load = load
        threading.Thread(target=self._listen, name="jitney-channel", daemon=True).start()

    def send(self, message: FromInstance) -> None:
        payloads = messages.detach_payloads(message) if isinstance(message, Report) else ()
        with self._sending:
            for payload in payloads:
                self._socket.sendall(messages.frame(messages.Payload(len(payload))))
                self._socket.sendall(payload)
            self._socket.sendall(messages.frame(message))

    def report(self, report: Report) -> None:
        if report.ended_at > self._measure_at:
            report.gauges["device_memory_bytes"] = devices.memory_bytes(self.load.device)
            self._measure_at = time.monotonic() + _MEASURE_EVERY_S
        self.send(report)

    def give_up(self, error: BaseException) -> None:
        self.send(Poisoned(Failure.of(error, "crashed")))
        os._exit(1)  # A broken device can hang an orderly exit.

    def claim(self, wait: bool = True) -> Add | None:
        """The next batch, which cannot be revoked from then on. After waiting, None means stop."""
        try:
            return self._take(self._claims.recv(CLAIM.size, 0 if wait else socket.MSG_DONTWAIT))
        except BlockingIOError:
            return None

    async def claim_async(self) -> Add | None:
        self._claims.setblocking(False)
        return self._take(await asyncio.get_running_loop().sock_recv(self._claims, CLAIM.size))

    def aborted(self) -> list[Abort]:
        return [self._aborted.popleft() for _ in range(len(self._aborted))]

    def _take(self, claimed: bytes) -> Add | None:
        if not claimed:
            return None
        (number,) = CLAIM.unpack(claimed)
        with self._arrived:
            while number not in self._batches:
                self._arrived.wait()
            return Add(number, self._batches.pop(number))

    def _listen(self) -> None:
        while True:
            match self._receive():
                case Add(number, tasks):
                    if self.look_ahead:
                        tasks = self.look_ahead(tasks)
                    with self._arrived:
                        self._batches[number] = tasks
                        self._arrived.notify()
                    del tasks  # Work on a revoked batch stops only once nothing holds it.
                case Revoked(number):
                    del self._batches[number]
                case Abort() as abort:
                    self._aborted.append(abort)
                    if self.on_abort:
                        self.on_abort()

    def _receive(self) -> ToInstance:
        try:
            (length,) = LENGTH.unpack(self._reader.read(LENGTH.size))
            message: ToInstance = messages.decode_to_instance(self._reader.read(length))
        except Exception:
            # The worker is gone. Free the device, and take the handler's children along.
            os.killpg(0, signal.SIGKILL)
            raise
        return message
