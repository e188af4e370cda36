"""How a client's tasks get to Redis. Single submits that overlap in time share a trip.

None ever waits for company. A caller that finds no trip under way makes its own. Those that come
meanwhile, and coroutines, which must not block, go in the next one, which a thread makes for them.
"""

import copy
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..base.errors import BrokerUnavailable, TaskRejected
from ..broker import producer
from ..broker.keys import Keys
from ..broker.link import Link
from ..broker.producer import Admission
from ..broker.scripts import pages
from ..config import ClientSettings

_LINGER_S = 1.0
"""How long the thread outlives its last trip."""


@dataclass(slots=True)
class Rider:
    """One task on its way. Once `wake` has been called, Redis has it, or `error` says why not."""

    reply: str
    options: producer.Options
    id: bytes
    payload: bytes
    wake: Callable[[], object]
    error: Exception | None = None


class Sender:
    def __init__(self, keys: Keys, link: Link, settings: ClientSettings) -> None:
        self._keys = keys
        self._link = link
        self._settings = settings
        self._lock = threading.Lock()
        self._waiting: list[Rider] = []
        self._under_way = self._has_thread = False
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def admit(self, admissions: Sequence[Admission]) -> list[dict[int, TaskRejected]]:
        """Make one trip now. Returns each admission's refusals, by index."""
        calls = [producer.admit(self._keys, *admission) for admission in admissions]
        wanted, retry_s = self._settings.min_replicas, self._settings.redis_retry_s
        if wanted:
            calls += producer.wait_for_replicas(self._keys, wanted)
        give_up_at = time.monotonic() + retry_s
        while True:
            answers = self._link.trip(calls, retry_s)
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
        with self._lock:
            if self._under_way or not may_block:
                self._waiting.append(rider)
                if not self._under_way:
                    self._call_thread()
                return
            self._under_way = True
        try:
            self._carry([rider])
        finally:
            with self._lock:
                self._under_way = False
                if self._waiting:
                    self._call_thread()

    def _call_thread(self) -> None:
        if not self._has_thread:
            threading.Thread(target=self._run, name="jitney-submits", daemon=True).start()
        self._under_way = self._has_thread = True
        self._bell.put(None)

    def _run(self) -> None:
        while True:
            try:
                self._bell.get(timeout=_LINGER_S)
            except queue.Empty:
                with self._lock:
                    self._has_thread = not self._bell.empty()
                    if not self._has_thread:
                        return
            else:
                while self._carry_waiting():
                    pass

    def _carry_waiting(self) -> bool:
        with self._lock:
            riders, self._waiting = self._waiting, []
            self._under_way = bool(riders)
        self._carry(riders)
        return bool(riders)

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
        groups: dict[tuple[str, producer.Options], list[Rider]] = {}
        for rider in riders:
            groups.setdefault((rider.reply, rider.options), []).append(rider)
        admissions = [
            Admission(reply, options, [(rider.id, rider.payload) for rider in group])
            for (reply, options), group in groups.items()
        ]
        for group, refused in zip(groups.values(), self.admit(admissions), strict=True):
            for index, refusal in refused.items():
                group[index].error = refusal
