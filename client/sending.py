"""How a client's tasks get to Redis. Single submits that overlap in time share a trip.

None ever waits for company. A caller that finds no trip under way makes its own. Those that come
meanwhile, and coroutines, which must not block, are carried by a thread. That thread never waits
for a caller, so one that a signal interrupts, or that submits from a handler, holds up no one.
"""

import copy
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..base.errors import BrokerUnavailable, TaskRejected
from ..broker import producer
from ..broker.keys import Keys
from ..broker.link import Link
from ..broker.producer import Admission
from ..broker.scripts import pages
from ..config import ClientSettings


@dataclass(slots=True)
class Rider:
    """One task on its way. Once `wake` has been called, Redis has it, or `error` says why not."""

    reply: str
    options: producer.WireOptions
    id: bytes
    payload: bytes
    wake: Callable[[], object]
    error: Exception | None = None


class Sender:
    def __init__(self, keys: Keys, link: Link, settings: ClientSettings) -> None:
        self._keys = keys
        self._link = link
        self._settings = settings
        self._alone = threading.Lock()
        self._waiting: queue.SimpleQueue[Rider | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._carrying = self._closed = False

    def admit(self, admissions: Sequence[Admission]) -> list[dict[int, TaskRejected]]:
        """Make one trip now. Returns each admission's refusals, by index."""
        calls = [producer.admit(self._keys, *admission) for admission in admissions]
        wanted, retry_s = self._settings.min_replicas, self._settings.redis_retry_s
        if wanted:
            calls += producer.wait_for_replicas(self._keys, wanted)
        give_up_at, repeated = time.monotonic() + retry_s, False
        while True:
            answers, repeated = self._link.trip(calls, retry_s, repeated), True
            refusals: list[dict[int, TaskRejected]] = answers[: len(admissions)]
            if not wanted or answers[-1] >= wanted:
                return refusals
            if sum(map(len, refusals)) == sum(len(one.tasks) for one in admissions):
                return refusals
            if time.monotonic() > give_up_at:
                raise BrokerUnavailable(
                    f"only {answers[-1]} of min_replicas = {wanted} replicas confirmed the task; "
                    "the primary has it, and it may run"
                )

    def send(self, rider: Rider, may_block: bool) -> None:
        if may_block and not self._carrying and self._alone.acquire(blocking=False):
            try:
                self._carry([rider])
            finally:
                self._alone.release()
            return
        self._waiting.put(rider)
        if self._closed:
            self._carry_waiting(None)
        elif self._thread is None:  # A race may start two, which does no harm.
            thread = threading.Thread(target=self._run, name="jitney-submits", daemon=True)
            thread.start()
            self._thread = thread

    def close(self) -> None:
        """End the thread, once it has carried those that wait."""
        self._closed = True
        self._waiting.put(None)

    def _run(self) -> None:
        while not self._closed:
            self._carry_waiting(self._waiting.get())
        self._carry_waiting(None)

    def _carry_waiting(self, first: Rider | None) -> None:
        self._carrying, riders = True, [first]
        with suppress(queue.Empty):
            while True:
                riders.append(self._waiting.get_nowait())
        self._carry([rider for rider in riders if rider])
        self._carrying = False
        if self._closed:
            self._waiting.put(None)  # We may have taken what was to end a thread.

    def _carry(self, riders: list[Rider]) -> None:
        failure: Exception | None = None
        for page in pages(riders, lambda rider: len(rider.payload)):
            try:
                if not failure:  # Or each page would wait out the same outage in turn.
                    self._admit_riders(page)
            except Exception as error:
                failure = error
            for rider in page:
                if failure:  # Raising an error writes to it, so no two callers get the same.
                    rider.error = failure if rider is riders[0] else copy.copy(failure)
                rider.wake()

    def _admit_riders(self, riders: Sequence[Rider]) -> None:
        groups: dict[tuple[str, producer.WireOptions], list[Rider]] = {}
        for rider in riders:
            groups.setdefault((rider.reply, rider.options), []).append(rider)
        admissions = [
            Admission(reply, options, [(rider.id, rider.payload) for rider in group])
            for (reply, options), group in groups.items()
        ]
        for group, refused in zip(groups.values(), self.admit(admissions), strict=True):
            for index, refusal in refused.items():
                group[index].error = refusal
