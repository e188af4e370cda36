"""One instance's process, seen from the worker: spawned, never forked, and never orphaned."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import Callable, Mapping

from ...base.engine import EngineTask
from ...base.host.orphans import EXIT_GRACE_S, kill_group, kill_group_when_orphaned, module_launch
from ...base.records import HeldTask
from ...config.built_ins import traits_of
from ...scheduler import Batch
from .. import messages
from ..messages import CLAIM, Add, FromInstance, Load, Revoked, ToInstance


class InstanceProcess(asyncio.Protocol):
    """A child process, the sockets to it, and the timer that kills it if a step takes too long."""

    def __init__(self, step_timeout_s: float, on_message: Callable[[FromInstance], None]) -> None:
        self.step_timeout_s = step_timeout_s
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._reader = messages.Reader()
        self._numbers, self._claims = socket.socketpair()
        self._disconnected = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None
        self._killed = self._held = self._needs_ids = False
        self._held_at = 0.0
        self._steps: dict[int, float] = {}
        """When each step that is under way began, by the `batch` that its report will have."""
        self._watchdog: asyncio.TimerHandle | None = None
        self.timed_out = self.interrupted = False
        self.unclaimed: list[int] = []
        """Once it has exited: the numbers of the batches that it never started."""
        self.last_step_began: float | None = None
        """Once it has exited: what `step_began` was then."""

    async def run(self, load: Load, environment: Mapping[str, str]) -> str:
        """Run the process to its end, deliver all that it said, and tell how it ended."""
        self._needs_ids = traits_of(load.handler).remote
        ours, theirs = socket.socketpair()
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=ours)
        try:
            with theirs:
                inherited = theirs.fileno(), self._claims.fileno()
                command, options = module_launch("jitney.worker.runtime", inherited)
                self._process = await asyncio.create_subprocess_exec(
                    *command, env=environment, **options
                )
            if self._killed:
                self.kill()
            with kill_group_when_orphaned(self._process.pid):
                self.send(load)
                code = await self._process.wait()
            self.kill()  # Children of the handler may still hold the device, or the channel.
            self._transport.resume_reading()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._disconnected.wait(), 1)
            self.unclaimed, self.last_step_began = self._take_claims(), self.step_began
        except OSError as error:
            return f"could not be spawned ({error})"
        finally:
            self.kill()
            self._process = None
            self._steps.clear()
            self._transport.abort()
            self._numbers.close()
            self._claims.close()
        return f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"

    def send_batch(self, batch: Batch) -> None:
        tasks = list(map(_for_engine, batch.tasks.values()))
        for task in tasks if self._needs_ids else ():
            held = batch.tasks[task.key]
            task.id, task.traceparent = held.id, held.traceparent
        self.send(Add(batch.number, tasks))
        try:
            self._numbers.send(CLAIM.pack(batch.number), socket.MSG_DONTWAIT)
        except BlockingIOError:  # The socket holds few writes, however short, so make them one.
            self._offer([*self._take_claims(), batch.number])

    def revoke(self, batch: Batch) -> bool:
        """Take the batch back, unless the instance has claimed it."""
        numbers = self._take_claims()
        self._offer([number for number in numbers if number != batch.number])
        if batch.number in numbers:
            self.send(Revoked(batch.number))
        return batch.number in numbers

    def send(self, message: ToInstance) -> None:
        if not self._transport.is_closing():
            self._transport.write(messages.frame(message))

    @property
    def step_began(self) -> float | None:
        """When the oldest step that is being timed began, on the monotonic clock."""
        return None if self._held else min(self._steps.values(), default=None)

    def time_step(self, batch: int, running: bool) -> None:
        """Start the clock of a new step, or stop it. A step that outlasts the timeout is killed."""
        self._steps.pop(batch, None)
        if running:
            self.keep_timing(batch)

    def keep_timing(self, batch: int) -> None:
        """Work has been added: start the clock, unless its step is already being timed."""
        self._steps.setdefault(batch, time.monotonic())
        if self._watchdog is None:
            self._watchdog = self._loop.call_later(self.step_timeout_s, self._check_step)

    def hold(self, held: bool) -> None:
        """Stop reading what it reports, or go on. The wait does not count against its step."""
        if held == self._held or not self._process or self._process.returncode is not None:
            return
        self._held = held
        if held:
            self._held_at = time.monotonic()
            self._transport.pause_reading()
            return
        self._transport.resume_reading()
        now = time.monotonic()
        for batch, began in self._steps.items():
            self._steps[batch] += now - max(self._held_at, began)
        if self._watchdog:
            self._watchdog.cancel()
        self._check_step()

    def stop(self) -> None:
        """Let an idle instance exit in good order."""
        self._numbers.close()
        self._loop.call_later(EXIT_GRACE_S, self.kill)

    def interrupt(self) -> None:
        """End it now, through no fault of its tasks."""
        self.interrupted = True
        self.kill()

    def time_out(self) -> None:
        self.timed_out = True
        self.kill()

    def kill(self) -> None:
        self._killed = True
        if self._process:
            kill_group(self._process.pid)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set()

    def _offer(self, numbers: list[int]) -> None:
        if numbers:
            self._numbers.sendall(b"".join(map(CLAIM.pack, numbers)))

    def _take_claims(self) -> list[int]:
        """One read takes them all, so the instance cannot start a later batch in between."""
        try:
            waiting = self._claims.recv(4096 * CLAIM.size, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        return [number for (number,) in CLAIM.iter_unpack(waiting)]

    def _check_step(self) -> None:
        self._watchdog = None
        if (began := self.step_began) is None:
            return
        left = began + self.step_timeout_s - time.monotonic()
        if left > 0:
            self._watchdog = self._loop.call_later(left, self._check_step)
        else:
            self.time_out()


def _for_engine(held: HeldTask) -> EngineTask:
    task = EngineTask(held.key, held.input, held.codec, held.size, held.deadline, held.tenant)
    task.priority = held.priority
    if held.progress:
        task.stream, task.resume = True, held.progress.resume
    return task


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
