"""Which queues a Redis has. Nothing here writes to it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext

from ...base.records import WorkerCounts
from .. import producer
from ..keys import QUEUE_PATTERN, Keys, queue_of
from ..redis.calls import Call, T, command, scan_all
from ..redis.connection import Connection


def find_queues(url: str) -> list[str]:
    """Scan for queues, since a plain XADD can make one that no list would know of."""
    found = {
        queue_of(key)
        for connection in Connection(url).to_each_primary()
        for key in _queue_keys(connection)
    }
    return sorted(name for name in found if name)


def _queue_keys(connection: Connection) -> Iterator[bytes]:
    options = "MATCH", QUEUE_PATTERN, "COUNT", 5000
    with closing(connection):
        for keys in scan_all(lambda at: connection.call(command("SCAN", at, *options))):
            yield from keys


class QueueFinder:
    """Tells whether a worker or a task has ever come to a queue."""

    def __init__(self, url: str, retry_s: float) -> None:
        self._url = url
        self._retry_s = retry_s
        self._connection = Connection(url)

    def exists(self, queue: str) -> bool:
        keys = Keys(queue)
        return bool(self._ask(queue, command("EXISTS", keys.state, keys.inbox)))

    def was_served(self, queue: str) -> bool:
        """A worker sets this field with its first heartbeat."""
        return bool(self._ask(queue, command("HEXISTS", Keys(queue).state, "beat_at")))

    def built_in(self, queue: str) -> str:
        """The queue's built-in handler. Empty for a user's own."""
        return self._ask(queue, producer.limits(Keys(queue))).built_in

    def workers(self, queue: str) -> tuple[list[WorkerCounts], float]:
        """The queue's live workers, and the time on Redis's clock."""
        with self._connection_to(queue) as connection:
            (workers, _), (seconds, microseconds) = connection.pipeline(
                [producer.workers(Keys(queue)), command("TIME")]
            )
        return workers, int(seconds) + int(microseconds) / 1e6

    def find_served(self) -> list[str]:
        return list(filter(self.was_served, find_queues(self._url)))

    def _ask(self, queue: str, ask: Call[T]) -> T:
        with self._connection_to(queue) as connection:
            return connection.call(ask, self._retry_s)

    def _connection_to(self, queue: str) -> AbstractContextManager[Connection]:
        if self._connection.topology.kind != "cluster":
            return nullcontext(self._connection)
        return closing(Connection(self._url, queue))  # The name decides the node.

    def close(self) -> None:
        self._connection.close()
