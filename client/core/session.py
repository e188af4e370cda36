"""The core that Queue and AsyncQueue share: every operation on tasks, over either driver."""

import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial

from ...base.errors import BrokerUnavailable, TaskRejected
from ...base.options import Options
from ...base.values.converters import converter_of
from ...broker import entries, estimates, inbox, producer
from ...broker.entries import NewTask
from ...broker.keys import Keys
from ...broker.redis.calls import Call, T
from ...broker.results import FINAL
from ...config import ClientSettings, load_client
from ..drivers import Driver, ThreadDriver
from ..drivers.thread_starts import stop_inherited
from .bulk import Bulk, send_all
from .diagnosis import Diagnosis
from .encoding import check_options, encode_id, encode_input
from .results import ResultReader, Waiter, not_found
from .stages import ChainStages
from .submitter import Submitter
from .tracked import TrackedTask

TimedOut = Callable[[TrackedTask, float | None], Awaitable[TimeoutError]]
"""Makes the error for a task that has no result after so many seconds."""


class Session:
    """One client's driver and private reply stream, for one queue.

    After a fork, the child drops those of its parent and makes its own. With `logs`, the
    reason for a long wait goes to Python's logging.
    """

    def __init__(
        self,
        queue: str,
        where: ClientSettings | str | None,
        logs: bool = False,
        new_driver: Callable[[str, str], Driver] = ThreadDriver,
        output: object = None,
    ) -> None:
        self.convert = None if output is None else converter_of(output, "output")
        """Makes each output of the type that the caller has named."""
        self._logs, self._new_driver = logs, new_driver
        try:
            self.keys = Keys(queue)
        except ValueError as error:
            raise InvalidName(str(error)) from None
        self.settings = where if isinstance(where, ClientSettings) else load_client(where)
        self._connect()
        _SESSIONS.add(self)

    def _connect(self) -> None:
        self.driver = driver = self._new_driver(self.settings.redis_url, self.keys.queue)
        self._lock_type = threading.Lock
        self.stages = ChainStages(self.keys, driver, self.settings)
        self.diagnosis = Diagnosis(self.stages, driver, self._logs)
        self._reader = ResultReader(self.keys, driver, self.settings, self.diagnosis.log_obstacle)
        self._submitter = Submitter(self.keys, driver, self.settings, self._reader)
        self._discards = driver.batcher("discards", partial(_discard_all, self.keys))
        # The work in the background must not keep a forgotten client alive, nor outlive it.
        self._end = weakref.finalize(self, _end, self._reader, driver)

    def _after_fork(self) -> None:
        if self._end.detach():
            _INHERITED.append(self.driver)
            self._connect()

    @property
    def reader(self) -> ResultReader:
        # gevent has patched the program since, and the old locks would block all its greenlets.
        if threading.Lock is not self._lock_type and self._end.alive:
            self.close()
            self._connect()
        return self._reader

    async def call(self, call: Call[T], patient: bool = False) -> T:
        """A patient call is retried for `redis_outage_s`, and any other for `redis_retry_s`."""
        self.reader.check_open()
        return await self.driver.call(call, self._retry_s(patient))

    async def admit(self, admissions: Sequence[Call[producer.Refusals]]) -> None:
        """Make calls that must all succeed, and be on `min_replicas`. Raises the first refusal."""
        self.reader.check_open()
        for refused in await self._submitter.admit(admissions, len(admissions)):
            for refusal in refused.values():
                raise refusal

    def close(self) -> None:
        self._end()
        self.driver.close()

    async def submit(
        self, value: object, options: Mapping[str, object], fresh_id: bytes = b""
    ) -> TrackedTask:
        """Send one task. A `fresh_id` has never been used, and serves if the options have no id."""
        reader, task_id = self.reader, options.get("id")
        reader.check_open()
        checked, payload = check_options({**options, "id": None}), encode_input(value)
        if task_id is None or task_id == "":
            task = TrackedTask(fresh_id, reader.name)
        else:
            # A chosen id may name a task that has ended, so its result is looked up when wanted.
            task = TrackedTask(encode_id(task_id))
            if task.id in reader.followed:  # An earlier task's result could be taken for its own.
                await self.drain()
        replies = entries.reply_names(task.reply, checked)
        await self._submitter.send(NewTask(checked, payload, task.id, replies), task)
        return task

    async def submit_all(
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
        return await send_all(self._submitter, reader, values, bulk)

    async def wait(
        self, task: TrackedTask, timeout: float | None = None, timed_out: TimedOut | None = None
    ) -> None:
        """Return once the task has its result."""
        if task.result:
            return
        reader, arrived = self.reader, self.driver.signal()
        if not reader.add_waiter(task, waiter := Waiter(arrived.set)):
            return
        try:
            if task.reply != reader.name:  # Redis has yet to be told to send this result here.
                await self._look_up(task, reader.name)
                task.reply = reader.name
            if not task.result and not await arrived.wait(waiter.left_of(timeout)):
                raise await (timed_out or self.timed_out)(task, timeout)
        finally:
            reader.remove_waiter(task, waiter)
        if waiter.error and not task.result:
            raise waiter.error

    async def drain(self) -> None:
        """Wait until all that is in the reply stream now has been delivered."""
        (marker_id,) = entries.ids_of(next(self._submitter.names).encode(), 0, 1)
        marker, arrived = TrackedTask(marker_id), self.driver.signal()
        reader, waiter = self.reader, Waiter(arrived.set)
        reader.add_waiter(marker, waiter)
        try:
            mark = producer.mark_results(self.keys, reader.name, marker.id)
            if await self.driver.call(mark, self._retry_s()):
                await arrived.wait(self.settings.redis_outage_s)
        finally:
            reader.remove_waiter(marker, waiter)

    async def read_chunks(
        self, task: TrackedTask, epoch: int, seq: int
    ) -> producer.ChunkPage | None:
        """A page of the task's log. From here on, its chunks are also sent to this client."""
        self.reader.check_open()
        if not task.result:
            await self._look_up(task, self.reader.name, patient=True)
        ended = task.result is not None
        page = await self.call(producer.read_chunks(self.keys, task.id, epoch, seq), patient=True)
        return page and page._replace(after_end=ended)

    async def status(self, task: TrackedTask) -> str:
        status = task.result[0]["status"] if task.result else await self._look_up(task, "")
        return await self.stages.status(task.id) if status == producer.FORWARDED else status

    async def statuses(self, tasks: Sequence[TrackedTask]) -> list[str | None]:
        """Many admitted tasks' statuses in few round trips. None stands for a task that is gone."""
        unknown, ask = (
            [task for task in tasks if not task.result],
            partial(producer.look_up, self.keys),
        )
        ids, found = [task.id for task in unknown], dict[bytes, str | None]()
        answers = await self.driver.call_for_each(ids, ask, self._retry_s()) if ids else []
        for task, answer in zip(unknown, answers, strict=True):
            if isinstance(answer, tuple):
                task.result = answer
            else:
                found[task.id] = "waiting" if answer == producer.FORWARDED else answer
        return [task.result[0]["status"] if task.result else found[task.id] for task in tasks]

    async def estimate(self, task: TrackedTask) -> estimates.Estimate | None:
        if await self.status(task) not in producer.UNSTARTED:
            return None
        return await self.stages.estimate(task.id)

    async def cancel(self, task: TrackedTask) -> bool:
        status = await self.status(task)
        return status == "cancelled" if task.result else await self.stages.cancel(task.id)

    async def forget(self, task: TrackedTask) -> bool:
        if await self.status(task) not in FINAL:
            return False
        if not task.forgotten:  # Or it might free a later task of the same id.
            if task.id in self.reader.followed:
                await self.drain()
            await self.driver.call(producer.forget(self.keys, [(task.id, 1)]), self._retry_s())
            task.forgotten = True
        return True

    async def discard(self, tasks: Sequence[TrackedTask]) -> None:
        """Cancel the tasks that have not ended, and free the results of all."""
        await _discard_all(self.keys, [tasks], self.driver)

    async def discard_soon(self, tasks: Sequence[TrackedTask]) -> None:
        """The same, in one round trip with those of other callers. It may return before that."""
        await self._discards.add(tasks)

    async def timed_out(self, task: TrackedTask, timeout: float | None) -> TimeoutError:
        """The error for a wait that was too long, with the cause if Redis tells it at once."""
        why = await self.why_no_result(task.id)
        return TimeoutError(
            f"the task {task.name!r} has no result after {timeout} s{why}; it goes on"
        )

    async def why_no_result(self, task_id: bytes = b"") -> str:
        """A colon and what keeps the queue, or the task's stage, from being served, or nothing."""
        return await self.diagnosis.why_no_result(task_id)

    def _retry_s(self, patient: bool = False) -> float:
        return self.settings.redis_outage_s if patient else self.settings.redis_retry_s

    async def _look_up(self, task: TrackedTask, reply: str, patient: bool = False) -> str:
        retry_s, look = self._retry_s(patient), producer.look_up(self.keys, [task.id], reply)
        is_new = bool(reply) and task.reply != reply and task.id not in self.reader.followed
        if is_new:
            self.reader.followed.add(task.id)
        (answer,) = await self.driver.call(look, retry_s)
        if answer is None and task.reply == self.reader.name and self._end.alive:
            await self.drain()  # With a short result_ttl, the result may be there alone.
            answer = task.result
        if answer is None:  # A task sent with a plain XADD has no record until it is admitted.
            pipeline = partial(self.driver.pipeline, retry_s=retry_s)
            async with aclosing(inbox.admit_all(pipeline, self.keys)) as steps:
                async for _ in steps:
                    if (answer := (await self.driver.call(look, retry_s))[0]) is not None:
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


async def _discard_all(keys: Keys, lists: Sequence[Sequence[TrackedTask]], driver: Driver) -> None:
    runs = list(entries.neighbours([task.id for tasks in lists for task in tasks]))
    # If Redis is down, only a saving is lost: results expire by themselves.
    with suppress(BrokerUnavailable):
        await driver.call_for_each(runs, partial(producer.forget, keys, cancel=True), 0)


def _end(reader: ResultReader, driver: Driver) -> None:
    reader.close()
    driver.close()


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()
_INHERITED: list[Driver] = []
"""A child keeps its parent's drivers, since closing a loop's sockets would unhook the parent's."""


def _reconnect_all() -> None:
    stop_inherited()
    for session in list(_SESSIONS):
        session._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reconnect_all)
