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
from ..broker import entries, producer
from ..broker.entries import NewEntry, NewTask
from ..broker.keys import Keys
from ..broker.producer import Refusals
from ..broker.redis.calls import Call, pages
from ..broker.redis.connection import Connection
from ..config import ClientSettings
from .results import ResultReader
from .threads import start_thread
from .tracked import TrackedTask

_LAST_TRY_S = 10
"""How long after `redis_retry_s` the last try of a submit may still reach Redis."""


@dataclass(slots=True)
class Submission:
    """One task on its way. Once `wake` has been called, Redis has it, or `error` says why not."""

    task: NewTask
    tracked: TrackedTask
    """If it has no id yet, it gets one when it is put in an entry."""
    wake: Callable[[], object]
    error: Exception | None = None


class Submitter:
    """Sends tasks. Single submits that overlap share an entry, but none is delayed for that.

    A caller that finds no round trip under way makes its own. A thread sends for those that come
    meanwhile, and for coroutines. It shares no lock with any caller, so one that a signal
    interrupts, or that submits from a signal's handler, holds up no one.
    """

    def __init__(
        self, keys: Keys, connection: Connection, settings: ClientSettings, reader: ResultReader
    ) -> None:
        self.names = entries.new_names()
        self._reader = reader
        self._keys = keys
        self._connection = connection
        self._settings = settings
        self._caller_sending = threading.Lock()
        self._waiting: queue.SimpleQueue[Submission | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._thread_sending = self._closed = False

    def admit(
        self, admissions: Sequence[Call[Refusals]], count: int, connection: Connection | None = None
    ) -> list[Refusals]:
        """Make one round trip now, with calls that admit `count` tasks in all."""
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
            admitted: list[Refusals] = answers[: len(admissions)]
            all_refused = sum(len(refused) for refused in admitted) == count
            if not wanted or answers[-1] >= wanted or all_refused:
                return admitted
            if time.monotonic() > give_up_at:
                raise BrokerUnavailable(
                    f"only {answers[-1]} of min_replicas = {wanted} replicas confirmed the task; "
                    "the primary has it, and it may run"
                )

    def admit_entries(
        self, sent: Sequence[NewEntry], reply: str, connection: Connection | None = None
    ) -> Refusals:
        """Make one round trip now. The refusals are by index among the tasks of all the entries."""
        retry_s, calls, firsts, count = self._settings.redis_retry_s + _LAST_TRY_S, [], [], 0
        for some in entries.calls_of(sent):
            calls.append(producer.admit(self._keys, some, reply, retry_s))
            firsts.append(count)
            count += sum(entry.inputs.length for entry in some)
        answers = zip(firsts, self.admit(calls, count, connection), strict=True)
        return {first + at: error for first, refused in answers for at, error in refused.items()}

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
        for page in pages(submissions, lambda one: len(one.task.input)):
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
        grouped = entries.group([one.task for one in page], self.names)
        in_order = [page[index] for _, indexes in grouped for index in indexes]
        ids = [task_id for entry, _ in grouped for task_id in entry.task_ids()]
        for one, task_id in zip(in_order, ids, strict=True):
            one.tracked.id = task_id
        if expected := [one.tracked for one in page if one.tracked.reply]:
            self._reader.expect(expected)
        reply = self._reader.name if expected else ""
        for index, refusal in self.admit_entries(
            [e for e, _ in grouped], reply, connection
        ).items():
            in_order[index].error = refusal
