"""How a client follows a task to the later stages of its chain, which lie in other queues."""

from contextlib import closing, suppress
from functools import partial

from ..base.errors import BrokerUnavailable
from ..base.records import WorkerCounts
from ..broker import estimates, producer
from ..broker.keys import Keys
from ..broker.outboxes.forwarder import Forwarder
from ..broker.redis.calls import Call, T
from ..broker.redis.connection import Connection, Connections
from ..config import ClientSettings


class ChainStages:
    """Asks about a task in whichever queue has it now. Between two stages it counts as waiting."""

    def __init__(self, keys: Keys, connection: Connection, settings: ClientSettings) -> None:
        self._keys, self._connection, self._settings = keys, connection, settings
        self._connections = Connections(settings.redis_url)

    def locate(self, task_id: bytes) -> producer.Stage | None:
        """None unless the task is at a later stage."""
        unended = self._call(self._connection, producer.describe(self._keys, task_id))
        return unended.stage if unended else None

    def status(self, task_id: bytes) -> str:
        """Of a task that was at a later stage when it was looked up."""
        if stage := self.locate(task_id):
            look = producer.look_up(Keys(stage.queue), [stage.id])
            if isinstance(answer := self._call(self._connections[stage.queue], look)[0], str):
                return answer
        return "waiting"

    def estimate(self, task_id: bytes) -> estimates.Estimate | None:
        estimate = self._call(self._connection, estimates.ask(self._keys, task_id))
        if estimate is None and (stage := self.locate(task_id)):
            return self._call(
                self._connections[stage.queue], estimates.ask(Keys(stage.queue), stage.id)
            )
        return estimate

    def workers(self, task_id: bytes) -> tuple[str, list[WorkerCounts], bool]:
        """The queue that the task is in, its live workers, and whether it is paused."""
        unended = self._connection.call(producer.describe(self._keys, task_id))
        queue = unended.stage.queue if unended and unended.stage else self._keys.queue
        connection = self._connection if queue == self._keys.queue else self._connections[queue]
        return queue, *connection.call(producer.workers(Keys(queue)))

    def cancel(self, task_id: bytes) -> bool:
        """Whether the task has ended as cancelled. If it had not started, it now never does."""
        calls = producer.describe(self._keys, task_id), producer.cancel(self._keys, [task_id])
        unended, (cancellation,) = self._connection.pipeline(calls, self._settings.redis_retry_s)
        self._await_recall(self._connection, self._keys, cancellation)
        if stage := unended and unended.stage:
            with suppress(BrokerUnavailable):  # A worker does the same, only later.
                connection, keys = self._connections[stage.queue], Keys(stage.queue)
                (at_stage,) = self._call(connection, producer.cancel(keys, [stage.id]))
                self._await_recall(connection, keys, at_stage)
        if unended and (unended.options.then or unended.options.notify):
            self.deliver_if_unserved()
        return bool(cancellation.state == "cancelled")

    def deliver_if_unserved(self) -> None:
        """Call this after cancelling, so that notices and chains do not wait for a worker."""
        with suppress(BrokerUnavailable), closing(Forwarder(self._settings)) as forwarder:
            if not self._connection.call(producer.workers(self._keys))[0]:
                forwarder.deliver(self._keys.queue)

    def close(self) -> None:
        self._connections.close()

    def _await_recall(
        self, connection: Connection, keys: Keys, done: producer.Cancellation
    ) -> None:
        producer.await_recalls(keys, done.recalled, partial(self._call, connection))

    def _call(self, connection: Connection, call: Call[T]) -> T:
        return connection.call(call, self._settings.redis_retry_s)
