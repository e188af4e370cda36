"""Takes results from queue to queue: handovers, chains' results, notices and cancels."""

from functools import partial

from ...base.backoff import backoff
from ...base.errors import BrokerUnavailable, JitneyError
from ...config import ClientSettings
from .. import jobs, producer
from ..keys import Keys
from ..redis.connection import Connections
from . import routes
from .collector import Collector, Page, Reply
from .routes import Destination

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.005, 0.25
_MAX_REMEMBERED, _MAX_JOB_CALLS = 10_000, 8


class Forwarder:
    """Delivers what any queue has for other queues. Any number may work on one queue at once.

    A destination that is full or away holds up only its own stream, which is tried again later.
    """

    def __init__(self, settings: ClientSettings, name: str, lease_s: float = 10) -> None:
        self._connections = Connections(settings.redis_url)
        self._name, self._lease_s, self._min_replicas = name, lease_s, settings.min_replicas
        self._pauses: dict[bytes, int] = {}
        """For each stream that is held up, how many tries in a row have moved nothing."""
        self.trouble = ""
        """The last error of a destination. Whoever reports it empties it."""

    def deliver(self, queue: str) -> float:
        """Deliver what is due, and return the seconds until more is. It raises JitneyErrors."""
        collector = Collector(self._connections[queue], Keys(queue), self._name, self._lease_s)
        return collector.deliver_rest(partial(self._deliver_page, queue, collector))

    def survey(self, queue: str) -> list[str]:
        """The queue and its neighbours, which may have no worker to deliver for them."""
        return [queue, *self._connections[queue].call(routes.survey(Keys(queue)))]

    def close(self) -> None:
        self._connections.close()

    def _deliver_page(self, source: str, collector: Collector, page: Page) -> None:
        destination, left = Destination.of(page.stream), list(page.replies)
        try:
            if destination.kind == "stage":
                home = destination.home
                goes_on = self._connections[home].call(routes.advance(Keys(home), left))
                left = [reply for reply, wanted in zip(left, goes_on, strict=True) if wanted]
            del left[: self._send(source, destination, left)]
            if destination.kind == "result":
                self._advance_jobs(destination.queue)
        except JitneyError as error:
            self.trouble = str(error)
        held_up = {reply.entry_id for reply in left}
        done = [entry_id for entry_id in page.entry_ids if entry_id not in held_up]
        pause_s = self._pause_for(page.stream, bool(done), bool(left))
        collector.acknowledge(page.stream, done, (), destination.queue, pause_s)

    def _send(self, source: str, destination: Destination, replies: list[Reply]) -> int:
        connection = self._connections[destination.queue]
        receive = routes.receive(source, destination, replies)
        if not self._min_replicas:
            return connection.call(receive)
        waits = producer.wait_for_replicas(Keys(destination.queue), self._min_replicas)
        taken, _, replicas = connection.pipeline([receive, *waits])
        if replicas < self._min_replicas:
            raise BrokerUnavailable(
                f"only {replicas} of min_replicas = {self._min_replicas} replicas confirmed "
                f"what was sent to the queue {destination.queue!r}"
            )
        return int(taken)

    def _advance_jobs(self, home: str) -> None:
        """A job whose last rows are away has none waiting, so its workers may have been stopped."""
        for _ in range(_MAX_JOB_CALLS):
            if not self._connections[home].call(jobs.advance(Keys(home))).has_more:
                return

    def _pause_for(self, stream: bytes, has_moved: bool, is_held_up: bool) -> float:
        """It doubles with each try that moves nothing."""
        earlier = self._pauses.pop(stream, 0)
        if not is_held_up:
            return 0.0
        if len(self._pauses) > _MAX_REMEMBERED:  # Other forwarders have emptied those streams.
            self._pauses.clear()
        self._pauses[stream] = 0 if has_moved else earlier + 1
        return backoff(self._pauses[stream], _FIRST_PAUSE_S, _MAX_PAUSE_S)
