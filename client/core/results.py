"""How results get from Redis to a client's callers."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat

from ...base.errors import BrokerUnavailable, JitneyError, TaskNotFound
from ...broker import producer
from ...broker.keys import Keys
from ...broker.producer import Arrival
from ...broker.redis.calls import MAX_BYTES, MAX_TASKS, pages
from ...broker.redis.errors import RedisRefuses
from ...broker.redis.round_trip import RetryBudget
from ...broker.results import FINAL, Result
from ...config import ClientSettings
from ..drivers import Driver
from .tracked import TrackedTask

_ASK_EVERY_S = 2.0
_RECONNECT_S = 0.2
_FEWEST_SWEPT = 4096
_START = b"0-0"
_LIGHT_BYTES, _TRIM_EVERY_S = 1024, 0.05
"""Light entries may lie a little after they are read, since each trim's reply wakes the reader."""

Listener = Callable[[Result], None]


@dataclass(eq=False)
class Waiter:
    """One caller that waits for one task's result."""

    wake: Callable[[], object]
    since: float = field(default_factory=time.monotonic)
    error: JitneyError | None = None
    """Set before `wake` is called, if the wait ends with no result."""

    def left_of(self, timeout: float | None) -> float | None:
        return None if timeout is None else self.since + timeout - time.monotonic()


class ResultReader:
    """Reads a client's private reply stream in the background, for any number of waiting callers.

    It also looks up each task that has been awaited for a while, so a caller gets a result or an
    error even if the stream, the task or Redis is lost. `on_long_wait` is then told since when
    the oldest of them has been awaited at least, and its id.

    Each event loop that uses the client reads for itself, since any other may stop. They share one
    cursor, so each entry is delivered once.
    """

    def __init__(
        self,
        keys: Keys,
        driver: Driver,
        settings: ClientSettings,
        on_long_wait: Callable[[float, bytes], None],
    ) -> None:
        self._on_long_wait = on_long_wait
        self.name = producer.private_reply_name()
        self._keys = keys
        self._outage_s = settings.redis_outage_s
        self._driver = driver
        self._cursor = _START
        # Reentrant, since the collector may close an abandoned stream() while we hold it.
        self._lock = threading.RLock()
        # Weak, so that tasks which nobody holds any more can be dropped. Sweeping them out costs
        # a fraction of what a WeakValueDictionary does.
        self._tracked: dict[bytes, weakref.ref[TrackedTask]] = {}
        self._sweep_at = _FEWEST_SWEPT
        self._waiters: dict[bytes, dict[Waiter, TrackedTask]] = {}
        self.followed: set[bytes] = set()
        """The ids chosen by callers whose results the stream has yet to bring."""
        self._listeners: dict[bytes, list[Listener]] = {}
        self._retry_budget: RetryBudget | None = None
        self._closed = False

    def expect(self, tasks: Iterable[TrackedTask]) -> None:
        """Keep the results of these tasks when they come, whether or not anyone waits yet."""
        with self._lock:
            for task in tasks:
                self._tracked[task.id] = weakref.ref(task)
            if len(self._tracked) > self._sweep_at:
                self._tracked = {id_: task for id_, task in self._tracked.items() if task()}
                self._sweep_at = _FEWEST_SWEPT + 2 * len(self._tracked)
            self._start()

    def add_waiter(self, task: TrackedTask, waiter: Waiter) -> bool:
        """Returns False, and will not wake the waiter, if the result is already there."""
        with self._lock:
            if task.result is None:
                self._start()
                self._waiters.setdefault(task.id, {})[waiter] = task
            return task.result is None

    def remove_waiter(self, task: TrackedTask, waiter: Waiter) -> None:
        with self._lock:
            waiters = self._waiters.get(task.id, {})
            if waiters.pop(waiter, None) and not waiters:
                del self._waiters[task.id]

    def add_listener(self, task_id: bytes, listener: Listener) -> None:
        """Pass on all that comes for the task, chunks included."""
        with self._lock:
            self._start()
            self._listeners.setdefault(task_id, []).append(listener)

    def remove_listener(self, task_id: bytes, listener: Listener) -> None:
        with self._lock:
            self._listeners[task_id].remove(listener)
            if not self._listeners[task_id]:
                del self._listeners[task_id]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._fail(list(self._waiters), self._closed_error)

    def check_open(self) -> None:
        if self._closed:
            raise self._closed_error()

    def _closed_error(self, _: bytes = b"") -> JitneyError:
        return JitneyError(f"this client of the queue {self._keys.queue!r} is closed")

    def _start(self) -> None:
        self.check_open()
        self._driver.keep_running("results", self._run)

    async def _run(self) -> None:
        with self._driver.apart() as driver:
            try:
                await self._read_until_closed(driver)
            except GeneratorExit:  # Its event loop has been dropped.
                return
            except BaseException:
                await self._drop_if_closed(driver)
                raise
            await self._drop_if_closed(driver)

    async def _drop_if_closed(self, driver: Driver) -> None:
        if self._closed:
            with suppress(JitneyError):  # The stream expires by itself.
                await driver.call(producer.drop_results(self._keys, self.name))

    async def _read_until_closed(self, driver: Driver) -> None:
        count, largest = 16, 0
        asked_at = trimmed_at = time.monotonic()
        missing: list[bytes] = []
        while not self._closed:
            try:
                cursor = self._cursor
                calls = [producer.read_results(self._keys, self.name, cursor, count)]
                if largest > _LIGHT_BYTES or time.monotonic() - trimmed_at > _TRIM_EVERY_S:
                    calls.insert(0, producer.trim_results(self._keys, self.name, cursor))
                    trimmed_at = time.monotonic()
                read_to, results, largest, caught_up = (await driver.pipeline(calls))[-1]
                with self._lock:
                    if is_ours := self._cursor == cursor:
                        self._cursor = read_to
                        self._deliver(results)
                del results  # A large output must not stay in memory for the next read's length.
                if largest:
                    count = max(1, min(4 * count, MAX_TASKS, MAX_BYTES // largest))
                if (
                    missing and caught_up and is_ours
                ):  # A result can outlive its record in the stream.
                    self._fail(missing, self._lost)
                    missing = []
                if time.monotonic() - asked_at > _ASK_EVERY_S:
                    missing = await self._look_up_awaited(driver, asked_at)
                    asked_at = time.monotonic()
                self._retry_budget = None
            except JitneyError as error:
                self._cursor = _START  # Another server may have taken over, with other entry ids.
                self._note_outage(error)
                await driver.sleep(_RECONNECT_S)

    def _note_outage(self, error: JitneyError) -> None:
        outage_s = 0 if isinstance(error, RedisRefuses) else self._outage_s
        self._retry_budget = self._retry_budget or RetryBudget(self._outage_s)
        if not (self._retry_budget.lasts() and outage_s):
            waited = self._awaited_since(time.monotonic() - outage_s)
            self._fail(waited, lambda _: BrokerUnavailable(str(error)))

    async def _look_up_awaited(self, driver: Driver, since: float) -> list[bytes]:
        """Keep the stream open, and deliver what it has missed. Returns the ids that are gone."""
        if self._tracked or self._waiters or self._listeners:
            await driver.call(producer.look_up(self._keys, [], self.name))
        awaited = await self._look_up(driver, self._awaited_since(since))
        if any(isinstance(answer, tuple) or answer is None for answer in awaited.values()):
            await self._catch_up(driver)
        if unended := [task_id for task_id, answer in awaited.items() if isinstance(answer, str)]:
            self._on_long_wait(since, unended[0])
        return [task_id for task_id, answer in awaited.items() if answer is None]

    async def _catch_up(self, driver: Driver) -> None:
        """The stream has missed one task, so the others must not each wait to be looked up."""
        self.followed.clear()
        with self._lock:
            tasks = [task for known in self._tracked.values() if (task := known()) and task.reply]
        for page in pages(tasks, lambda _: 0):
            answers = await self._look_up(driver, [task.id for task in page])
            with self._lock:
                for task in page:
                    if answers[task.id] is None and task.id not in self._waiters:
                        task.reply = ""  # Whoever waits for it then looks it up at once.
            if all(isinstance(answer, str) for answer in answers.values()):
                return

    async def _look_up(
        self, driver: Driver, ids: Sequence[bytes]
    ) -> dict[bytes, Result | str | None]:
        ask = partial(producer.look_up, self._keys, reply=self.name)
        answers = dict(zip(ids, await driver.call_for_each(ids, ask, 0), strict=True))
        ended = ((id_, got) for id_, got in answers.items() if isinstance(got, tuple))
        self._deliver(Arrival(fields, [id_], [output]) for id_, (fields, output) in ended)
        return answers

    def _lost(self, task_id: bytes) -> JitneyError:
        return not_found(self._keys.queue, task_id)

    def _awaited_since(self, since: float) -> list[bytes]:
        with self._lock:
            return [
                task_id
                for task_id, waiters in self._waiters.items()
                if any(w.since <= since and task.reply for w, task in waiters.items())
            ]

    def _deliver(self, arrivals: Iterable[Arrival]) -> None:
        woken: list[Waiter] = []
        heard: list[tuple[Listener, Result]] = []
        with self._lock:
            for fields, ids, outputs in arrivals:
                results = dict(zip(ids, zip(repeat(fields), outputs), strict=True))
                for task_id in results.keys() & self._listeners.keys():
                    heard += [(listener, results[task_id]) for listener in self._listeners[task_id]]
                if fields["status"] in FINAL:
                    woken += self._end(results)
        for listener, result in heard:
            listener(result)
        for waiter in woken:
            waiter.wake()

    def _end(self, results: dict[bytes, Result]) -> list[Waiter]:
        """Give tasks their final results, under the lock. Returns those who wait for them."""
        woken = []
        self.followed.difference_update(results)
        for task_id, result in results.items():
            if (expected := self._tracked.pop(task_id, None)) and (task := expected()):
                task.result = result
        for task_id in results.keys() & self._waiters.keys():
            for waiter, task in self._waiters.pop(task_id).items():
                task.result = results[task_id]
                woken.append(waiter)
        return woken

    def _fail(self, ids: list[bytes], error: Callable[[bytes], JitneyError]) -> None:
        with self._lock:
            failed = [(id_, waiter) for id_ in ids for waiter in self._waiters.pop(id_, ())]
        for task_id, waiter in failed:
            waiter.error = error(task_id)
            waiter.wake()


def not_found(queue: str, task_id: bytes) -> TaskNotFound:
    return TaskNotFound(
        f"the queue {queue!r} has no task {task_id.decode(errors='replace')!r}: it was never "
        "admitted, its result was forgotten or is past its time, or Redis has lost its data"
    )
