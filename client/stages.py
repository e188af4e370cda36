"""How a client follows a task to the later stages of its chain, which lie in other queues."""

from contextlib import closing, suppress
from functools import partial

from ..base.errors import BrokerUnavailable
from ..base.records import WorkerCounts
from ..broker import estimates, producer
from ..broker.delivery import routes
from ..broker.delivery.forwarder import Forwarder
from ..broker.keys import Keys
from ..broker.redis.calls import Call, T
from ..broker.redis.connection import Connection, Connections
from ..config import ClientSettings


class ChainStages:
    """Asks about a task in whichever queue has it now. Between two stages it counts as waiting."""

    def __init__(self, keys: Keys, connection: Connection, settings: ClientSettings) -> None:
        self._keys, self._connection, self._settings = keys, connection, settings
        self._connections = Connections(settings.redis_url)

    def locate(self, task_id: bytes) -> routes.Location | None:
        """None unless the task is at a later stage."""
        found = self._call(self._connection, routes.locate(self._keys, task_id))
        return found if found and found.queue else None

    def status(self, task_id: bytes) -> str:
        """Of a task that was away when it was looked up."""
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
        found = self._connection.call(routes.locate(self._keys, task_id))
        queue = found.queue if found and found.queue else self._keys.queue
        connection = self._connection if queue == self._keys.queue else self._connections[queue]
        return queue, *connection.call(producer.workers(Keys(queue)))

    def cancel(self, task_id: bytes) -> bool:
        """Whether the task has ended as cancelled. If it had not started, it now never does."""
        calls = routes.locate(self._keys, task_id), producer.cancel(self._keys, [task_id])
        found, (cancellation,) = self._connection.pipeline(calls, self._settings.redis_retry_s)
        self._await_recall(self._connection, cancellation)
        if found and found.queue:
            with suppress(BrokerUnavailable):  # A worker does the same, only later.
                connection = self._connections[found.queue]
                cancel = producer.cancel(Keys(found.queue), [found.id])
                self._await_recall(connection, self._call(connection, cancel)[0])
        if found is not None:
            self.deliver_if_unserved()
        return bool(cancellation.state == "cancelled")

    def deliver_if_unserved(self) -> None:
        """Call this after cancelling, so that notices and chains do not wait for a worker."""
        with suppress(BrokerUnavailable), closing(Forwarder(self._settings, "client")) as forwarder:
            if not self._connection.call(producer.workers(self._keys))[0]:
                forwarder.deliver(self._keys.queue)

    def close(self) -> None:
        self._connections.close()

    def _await_recall(self, connection: Connection, cancellation: producer.Cancellation) -> None:
        if cancellation.still_held:
            producer.await_recalls([cancellation.still_held], partial(self._call, connection))

    def _call(self, connection: Connection, call: Call[T]) -> T:
        return connection.call(call, self._settings.redis_retry_s)
