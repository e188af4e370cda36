"""What Queue and AsyncQueue share: every operation on tasks except the wait for a result."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from ..base.errors import BrokerUnavailable, TaskRejected
from ..base.options import Options
from ..broker import entries, estimates, inbox, producer
from ..broker.entries import NewTask
from ..broker.keys import Keys
from ..broker.redis.calls import Call, T
from ..broker.redis.connection import Connection
from ..broker.results import FINAL
from ..config import ClientSettings, load_client
from .bulk import Bulk, send_all
from .diagnosis import Diagnosis
from .encoding import check_options, encode_id, encode_input
from .results import ResultReader, Waiter, not_found
from .stages import ChainStages
from .submitter import Submission, Submitter
from .threads import stop_inherited
from .tracked import TrackedTask


class Session:
    """One client's connections, threads and private reply stream, for one queue.

    After a fork, the child drops those of its parent and makes its own. With `logs`, the
    reason for a long wait goes to Python's logging.
    """

    def __init__(self, queue: str, where: ClientSettings | str | None, logs: bool = False) -> None:
        self._logs = logs
        try:
            self.keys = Keys(queue)
        except ValueError as error:
            raise InvalidName(str(error)) from None
        self.settings = where if isinstance(where, ClientSettings) else load_client(where)
        self._connect()
        _SESSIONS.add(self)

    def _connect(self) -> None:
        self._connection = Connection(self.settings.redis_url, self.keys.queue)
        self._lock_type = threading.Lock
        self.stages = ChainStages(self.keys, self._connection, self.settings)
        self.diagnosis = Diagnosis(self.stages, self._logs)
        self._reader = ResultReader(self.keys, self.settings, self.diagnosis.log_obstacle)
        self._submitter = Submitter(self.keys, self._connection, self.settings, self._reader)
        # The threads must not keep a forgotten client alive, nor outlive it.
        self._end_threads = weakref.finalize(self, _end_threads, self._reader, self._submitter)

    def _after_fork(self) -> None:
        if self._end_threads.detach():
            self._connect()

    @property
    def reader(self) -> ResultReader:
        # gevent has patched the program since, and the old locks would block all its greenlets.
        if threading.Lock is not self._lock_type and self._end_threads.alive:
            self.close()
            self._connect()
        return self._reader

    def call(self, call: Call[T], patient: bool = False) -> T:
        """A patient call is retried for `redis_outage_s`, and any other for `redis_retry_s`."""
        self.reader.check_open()
        settings = self.settings
        return self._connection.call(
            call, settings.redis_outage_s if patient else settings.redis_retry_s
        )

    def admit(self, admissions: Sequence[Call[producer.Refusals]]) -> None:
        """Make calls that must all succeed, and be on `min_replicas`. Raises the first refusal."""
        self.reader.check_open()
        for refused in self._submitter.admit(admissions, len(admissions)):
            for refusal in refused.values():
                raise refusal

    def close(self) -> None:
        self._end_threads()
        self._connection.close()
        self.stages.close()

    def submit(
        self,
        value: object,
        options: Mapping[str, object],
        wake: Callable[[], object],
        may_block: bool,
        fresh_id: bytes = b"",
    ) -> tuple[TrackedTask, Submission]:
        """Send one task, and have `wake` called once the submission tells how that went."""
        self.reader.check_open()
        task_id = options.get("id")
        checked, payload = check_options({**options, "id": None}), encode_input(value)
        if task_id is None or task_id == "":
            task = TrackedTask(fresh_id, self.reader.name)
        else:
            # A chosen id may name a task that has ended, so its result is looked up when wanted.
            task = TrackedTask(encode_id(task_id))
        replies = entries.reply_names(task.reply, checked)
        submission = Submission(NewTask(checked, payload, task.id, replies), task, wake)
        self._submitter.send(submission, may_block)
        return task, submission

    def submit_all(
        self,
        values: Sequence[object],
        options: Options | TaskRejected,
        names: Iterator[str] | None = None,
        keep_part: bool = False,
        shows_ids: bool = True,
    ) -> list[TrackedTask | TaskRejected]:
        """One task or refusal for each value. Bulk says what the last arguments mean."""
        reader = self.reader
        reader.check_open()
        if isinstance(options, TaskRejected):  # Raising an error writes to it, so each has its own.
            return [TaskRejected(str(options), options.code) for _ in values]
        bulk = Bulk(options, names or self._submitter.names, shows_ids, keep_part)
        return send_all(self._submitter, reader, values, bulk)

    def must_follow(self, task: TrackedTask) -> bool:
        """Whether Redis has yet to be told to send this result here."""
        return task.reply != self.reader.name

    def follow(self, task: TrackedTask) -> None:
        self._look_up(task, self.reader.name)
        task.reply = self.reader.name

    def drain(self) -> None:
        """Wait until all that is in the reply stream now has been delivered."""
        (marker_id,) = entries.ids_of(next(self._submitter.names).encode(), 0, 1)
        marker, arrived = TrackedTask(marker_id), threading.Event()
        reader, waiter = self.reader, Waiter(arrived.set)
        reader.add_waiter(marker, waiter)
        try:
            mark = producer.mark_results(self.keys, reader.name, marker.id)
            if self._connection.call(mark, self.settings.redis_retry_s):
                arrived.wait(self.settings.redis_outage_s)
        finally:
            reader.remove_waiter(marker, waiter)

    def must_drain(self, task_id: object) -> bool:
        """Whether the result of an earlier task of this id could be taken for a new one's."""
        return bool(task_id) and encode_id(task_id) in self.reader.followed

    def read_chunks(
        self, task: TrackedTask, epoch: int, seq: int, patient: bool
    ) -> producer.ChunkPage | None:
        """A page of the task's log. From here on, its chunks are also sent to this client."""
        self.reader.check_open()
        retry_s = self.settings.redis_outage_s if patient else self.settings.redis_retry_s
        if not task.result:
            self._look_up(task, self.reader.name, retry_s)
        ended = task.result is not None
        page = self._connection.call(producer.read_chunks(self.keys, task.id, epoch, seq), retry_s)
        return page and page._replace(after_end=ended)

    def status(self, task: TrackedTask) -> str:
        status = task.result[0]["status"] if task.result else self._look_up(task, "")
        return self.stages.status(task.id) if status == producer.FORWARDED else status

    def statuses(self, tasks: Sequence[TrackedTask]) -> list[str | None]:
        """Many admitted tasks' statuses in few round trips. None stands for a task that is gone."""
        unknown = [task for task in tasks if not task.result]
        answers = self._for_each([task.id for task in unknown], producer.look_up)
        found: dict[bytes, str | None] = {}
        for task, answer in zip(unknown, answers, strict=True):
            if isinstance(answer, tuple):
                task.result = answer
            else:
                found[task.id] = "waiting" if answer == producer.FORWARDED else answer
        return [task.result[0]["status"] if task.result else found[task.id] for task in tasks]

    def estimate(self, task: TrackedTask) -> estimates.Estimate | None:
        if self.status(task) not in producer.UNSTARTED:
            return None
        return self.estimate_admitted(task)

    def estimate_admitted(self, task: TrackedTask) -> estimates.Estimate | None:
        return self.stages.estimate(task.id)

    def cancel(self, task: TrackedTask) -> bool:
        status = self.status(task)
        return status == "cancelled" if task.result else self.stages.cancel(task.id)

    def forget(self, task: TrackedTask) -> bool:
        if self.status(task) not in FINAL:
            return False
        if not task.forgotten:  # Or it might free a later task of the same id.
            if task.id in self.reader.followed:
                self.drain()
            self._connection.call(
                producer.forget(self.keys, [(task.id, 1)]), self.settings.redis_retry_s
            )
            task.forgotten = True
        return True

    def discard(self, tasks: Sequence[TrackedTask]) -> None:
        """Cancel the tasks that have not ended, and free the results of all."""
        runs = list(entries.neighbours([task.id for task in tasks]))
        # If Redis is away, only a saving is lost: results expire by themselves.
        with suppress(BrokerUnavailable):
            self._for_each(runs, partial(producer.forget, cancel=True), 0)

    def timed_out(self, task: TrackedTask, timeout: float | None) -> TimeoutError:
        """The error for a wait that was too long, with the cause if Redis tells it at once."""
        why = self.why_no_result(task.id)
        return TimeoutError(
            f"the task {task.name!r} has no result after {timeout} s{why}; it goes on"
        )

    def why_no_result(self, task_id: bytes = b"") -> str:
        """A colon and what keeps the queue, or the task's stage, from being served, or nothing."""
        return self.diagnosis.why_no_result(task_id)

    def _for_each(
        self,
        items: Sequence[Any],
        make_call: Callable[[Keys, Sequence[Any]], Call[list[T]]],
        retry_s: float | None = None,
    ) -> list[T]:
        retry_s = self.settings.redis_retry_s if retry_s is None else retry_s
        return [
            *producer.for_each(
                items, lambda page: self._connection.call(make_call(self.keys, page), retry_s)
            )
        ]

    def _look_up(self, task: TrackedTask, reply: str, retry_s: float = 0) -> str:
        retry_s = retry_s or self.settings.redis_retry_s
        look = producer.look_up(self.keys, [task.id], reply)
        is_new = bool(reply) and task.reply != reply and task.id not in self.reader.followed
        if is_new:
            self.reader.followed.add(task.id)
        (answer,) = self._connection.call(look, retry_s)
        if answer is None and task.reply == self.reader.name and self._end_threads.alive:
            self.drain()  # With a short result_ttl, the result may be there alone.
            answer = task.result
        # A task sent with a plain XADD has no record until it is admitted, so do that now.
        if answer is None:
            for _ in chain(inbox.admit_all(self._connection, self.keys, retry_s), [None]):
                if (answer := self._connection.call(look, retry_s)[0]) is not None:
                    break
        if is_new and not isinstance(answer, str):
            self.reader.followed.discard(task.id)
        if answer is None:
            raise not_found(self.keys.queue, task.id)
        if isinstance(answer, str):
            return answer
        task.result = answer
        return task.result[0]["status"]


class InvalidName(TaskRejected, ValueError):
    """No task can be sent to a queue of this name."""


def _end_threads(reader: ResultReader, submitter: Submitter) -> None:
    reader.close()
    submitter.close()


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _reconnect_all() -> None:
    stop_inherited()
    for session in list(_SESSIONS):
        session._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reconnect_all)
