"""How a client follows a task to the later stages of its chain, which lie in other queues."""

import time
from contextlib import closing, suppress

from ...base.errors import BrokerUnavailable
from ...base.records import WorkerCounts
from ...broker import estimates, producer
from ...broker.keys import Keys
from ...broker.outboxes.forwarder import Forwarder
from ...broker.redis.calls import Call, T
from ...config import ClientSettings
from ..drivers import Driver


class ChainStages:
    """Asks about a task in whichever queue has it now. Between two stages it counts as waiting."""

    def __init__(self, keys: Keys, driver: Driver, settings: ClientSettings) -> None:
        self._keys, self._driver, self._settings = keys, driver, settings

    async def locate(self, task_id: bytes) -> producer.Stage | None:
        """None unless the task is at a later stage."""
        unended = await self._call(producer.describe(self._keys, task_id))
        return unended.stage if unended else None

    async def status(self, task_id: bytes) -> str:
        """Of a task that was at a later stage when it was looked up."""
        if stage := await self.locate(task_id):
            (answer,) = await self._call(
                producer.look_up(Keys(stage.queue), [stage.id]), stage.queue
            )
            if isinstance(answer, str):
                return answer
        return "waiting"

    async def estimate(self, task_id: bytes) -> estimates.Estimate | None:
        estimate = await self._call(estimates.ask(self._keys, task_id))
        if estimate is None and (stage := await self.locate(task_id)):
            return await self._call(estimates.ask(Keys(stage.queue), stage.id), stage.queue)
        return estimate

    async def workers(self, task_id: bytes) -> tuple[str, list[WorkerCounts], bool]:
        """The queue that the task is in, its live workers, and whether it is paused."""
        unended = await self._driver.call(producer.describe(self._keys, task_id))
        queue = unended.stage.queue if unended and unended.stage else self._keys.queue
        return queue, *await self.workers_of(queue)

    async def workers_of(self, queue: str) -> tuple[list[WorkerCounts], bool]:
        """A queue's live workers, and whether it is paused."""
        return await self._driver.call(producer.workers(Keys(queue)), queue=queue)

    async def cancel(self, task_id: bytes) -> bool:
        """Whether the task has ended as cancelled. If it had not started, it now never does."""
        calls = producer.describe(self._keys, task_id), producer.cancel(self._keys, [task_id])
        unended, (cancellation,) = await self._driver.pipeline(calls, self._settings.redis_retry_s)
        await self._await_recall(self._keys, cancellation)
        if stage := unended and unended.stage:
            with suppress(BrokerUnavailable):  # A worker does the same, only later.
                keys = Keys(stage.queue)
                (at_stage,) = await self._call(producer.cancel(keys, [stage.id]), stage.queue)
                await self._await_recall(keys, at_stage)
        if unended and (unended.options.then or unended.options.notify):
            await self.deliver_if_unserved()
        return bool(cancellation.state == "cancelled")

    async def deliver_if_unserved(self) -> None:
        """Call this after cancelling, so that notices and chains do not wait for a worker."""
        with suppress(BrokerUnavailable):
            workers, _ = await self._driver.call(producer.workers(self._keys))
            if not workers:
                await self._driver.run_blocking(self._deliver)

    def _deliver(self) -> None:
        with closing(Forwarder(self._settings)) as forwarder:
            forwarder.deliver(self._keys.queue)

    async def _await_recall(self, keys: Keys, done: producer.Cancellation) -> None:
        """Give a worker a moment to let go of the task."""
        give_up_at = time.monotonic() + producer.RECALL_WAIT_S
        while done.recalled and time.monotonic() < give_up_at:
            if not await self._call(producer.still_held(keys, done.recalled), keys.queue):
                return
            await self._driver.sleep(producer.RECALL_POLL_S)

    async def _call(self, call: Call[T], queue: str = "") -> T:
        return await self._driver.call(call, self._settings.redis_retry_s, queue)
