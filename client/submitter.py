"""How a client's tasks get to Redis."""

import copy
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from ..base.errors import BrokerUnavailable
from ..broker import producer
from ..broker.keys import Keys
from ..broker.producer import Admitted
from ..broker.redis.calls import Call, pages
from ..broker.redis.connection import Connection
from ..config import ClientSettings
from .threads import start_thread


@dataclass(slots=True)
class Submission:
    """One task on its way. Once `wake` has been called, Redis has it, or `error` says why not."""

    reply: str
    options: producer.WireOptions
    id: bytes
    payload: bytes
    wake: Callable[[], object]
    error: Exception | None = None


class Submitter:
    """Sends tasks. Single submits that overlap share a trip, but none is delayed for that.

    A caller that finds no trip under way makes its own. A thread sends for those that come
    meanwhile, and for coroutines. It shares no lock with any caller, so one that a signal
    interrupts, or that submits from a signal's handler, holds up no one.
    """

    def __init__(self, keys: Keys, connection: Connection, settings: ClientSettings) -> None:
        self._keys = keys
        self._connection = connection
        self._settings = settings
        self._caller_sending = threading.Lock()
        self._waiting: queue.SimpleQueue[Submission | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._thread_sending = self._closed = False

    def admit(
        self, admissions: Sequence[Call[Admitted]], count: int, connection: Connection | None = None
    ) -> list[Admitted]:
        """Make one trip now, with calls that admit `count` tasks in all."""
        calls: list[Call[Any]] = [*admissions]
        wanted, retry_s = self._settings.min_replicas, self._settings.redis_retry_s
        if wanted:
            calls += producer.wait_for_replicas(self._keys, wanted)
        give_up_at, repeated = time.monotonic() + retry_s, False
        while True:
            answers, repeated = (
                (connection or self._connection).pipeline(calls, retry_s, repeated),
                True,
            )
            admitted: list[Admitted] = answers[: len(admissions)]
            all_refused = sum(len(one.refused) for one in admitted) == count
            if not wanted or answers[-1] >= wanted or all_refused:
                return admitted
            if time.monotonic() > give_up_at:
                raise BrokerUnavailable(
                    f"only {answers[-1]} of min_replicas = {wanted} replicas confirmed the task; "
                    "the primary has it, and it may run"
                )

    def send(self, submission: Submission, may_block: bool) -> None:
        if may_block and not self._thread_sending and self._caller_sending.acquire(blocking=False):
            try:
                self._send_all([submission], self._connection)
            finally:
                self._caller_sending.release()
            return
        self._waiting.put(submission)
        if self._thread is None or self._closed:  # A race may start two, which does no harm.
            self._thread = start_thread("submits", self._run)

    def close(self) -> None:
        """End the thread, once it has sent what waits."""
        self._closed = True
        self._waiting.put(None)

    def _run(self) -> None:
        with closing(self._connection.copy()) as connection:
            while True:
                waiting = [self._waiting.get()]
                self._thread_sending, is_last = True, self._closed
                with suppress(queue.Empty):
                    while True:
                        waiting.append(self._waiting.get_nowait())
                self._send_all([one for one in waiting if one], connection)
                waiting.clear()  # Or their payloads would stay until the next submit.
                self._thread_sending = False
                if self._closed:
                    self._waiting.put(None)  # It may have taken the one that close() left.
                if is_last:
                    return

    def _send_all(self, submissions: list[Submission], connection: Connection) -> None:
        failure: Exception | None = None
        for page in pages(submissions, lambda one: len(one.payload)):
            try:
                if not failure:  # Or each page would wait out the same outage in turn.
                    self._send_page(page, connection)
            except Exception as error:
                failure = error
            for one in page:
                if failure:  # Raising an error writes to it, so no two callers get the same.
                    one.error = failure if one is submissions[0] else copy.copy(failure)
                one.wake()

    def _send_page(self, page: Sequence[Submission], connection: Connection) -> None:
        groups: dict[tuple[str, producer.WireOptions], list[Submission]] = {}
        for one in page:
            groups.setdefault((one.reply, one.options), []).append(one)
        admissions = [
            producer.admit(self._keys, reply, options, [(one.id, one.payload) for one in group])
            for (reply, options), group in groups.items()
        ]
        answers = self.admit(admissions, len(page), connection)
        for group, admitted in zip(groups.values(), answers, strict=True):
            for index, refusal in admitted.refused.items():
                group[index].error = refusal
