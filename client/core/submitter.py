"""How a client's tasks get to Redis."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...base.errors import BrokerUnavailable
from ...broker import entries, producer
from ...broker.entries import NewEntry, NewTask
from ...broker.keys import Keys
from ...broker.producer import Refusals
from ...broker.redis.calls import Call, pages
from ...config import ClientSettings
from ..drivers import Driver, Signal
from .results import ResultReader
from .tracked import TrackedTask

_LAST_TRY_S = 10
"""How long after `redis_retry_s` the last try of a submit may still reach Redis."""


@dataclass(slots=True)
class _Submission:
    """One task on its way. Once it is `done`, Redis has it, or `error` says why not."""

    task: NewTask
    tracked: TrackedTask
    done: Signal
    error: Exception | None = None


class Submitter:
    """Sends tasks. Single submits that overlap share an entry, but none is delayed for that."""

    def __init__(
        self, keys: Keys, driver: Driver, settings: ClientSettings, reader: ResultReader
    ) -> None:
        self.names = entries.new_names()
        self._reader = reader
        self._keys = keys
        self._driver = driver
        self._settings = settings
        self._batcher = driver.batcher("submits", self._send_all)

    async def admit(
        self, admissions: Sequence[Call[Refusals]], count: int, driver: Driver | None = None
    ) -> list[Refusals]:
        """Make one round trip now, with calls that admit `count` tasks in all."""
        calls: list[Call[Any]] = [*admissions]
        wanted, retry_s = self._settings.min_replicas, self._settings.redis_retry_s
        if wanted:
            calls += producer.wait_for_replicas(self._keys, wanted)
        give_up_at, repeated = time.monotonic() + retry_s, False
        while True:
            answers = await (driver or self._driver).pipeline(calls, retry_s, repeated)
            admitted: list[Refusals] = answers[: len(admissions)]
            all_refused = sum(len(refused) for refused in admitted) == count
            if not wanted or answers[-1] >= wanted or all_refused:
                return admitted
            if time.monotonic() > give_up_at:
                raise BrokerUnavailable(
                    f"only {answers[-1]} of min_replicas = {wanted} replicas confirmed the task; "
                    "the primary has it, and it may run"
                )
            repeated = True

    async def admit_entries(
        self, sent: Sequence[NewEntry], reply: str, driver: Driver | None = None
    ) -> Refusals:
        """Make one round trip now. The refusals are by index among the tasks of all the entries."""
        retry_s, calls, firsts, count = self._settings.redis_retry_s + _LAST_TRY_S, [], [], 0
        for some in entries.calls_of(sent):
            calls.append(producer.admit(self._keys, some, reply, retry_s))
            firsts.append(count)
            count += sum(entry.inputs.length for entry in some)
        answers = zip(firsts, await self.admit(calls, count, driver), strict=True)
        return {first + at: error for first, refused in answers for at, error in refused.items()}

    async def send(self, task: NewTask, tracked: TrackedTask) -> None:
        """Return once Redis has the task. If it has no id yet, `tracked` has got one by then."""
        submission = _Submission(task, tracked, self._driver.signal())
        await self._batcher.add(submission)
        await submission.done.wait()
        if submission.error:
            raise submission.error

    async def _send_all(self, submissions: list[_Submission], driver: Driver) -> None:
        failure: Exception | None = None
        for page in pages(submissions, lambda one: len(one.task.input)):
            try:
                if not failure:  # Or each page would wait out the same outage in turn.
                    await self._send_page(page, driver)
            except Exception as error:
                failure = error
            for one in page:
                if failure:  # Raising an error writes to it, so no two callers get the same.
                    one.error = failure if one is submissions[0] else copy.copy(failure)
                one.done.set()

    async def _send_page(self, page: Sequence[_Submission], driver: Driver) -> None:
        grouped = entries.group([one.task for one in page], self.names)
        in_order = [page[index] for _, indexes in grouped for index in indexes]
        ids = [task_id for entry, _ in grouped for task_id in entry.task_ids()]
        for one, task_id in zip(in_order, ids, strict=True):
            one.tracked.id = task_id
        if expected := [one.tracked for one in page if one.tracked.reply]:
            self._reader.expect(expected)
        reply = self._reader.name if expected else ""
        refusals = await self.admit_entries([entry for entry, _ in grouped], reply, driver)
        for index, refusal in refusals.items():
            in_order[index].error = refusal
