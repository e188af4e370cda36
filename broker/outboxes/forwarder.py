"""Takes results from queue to queue: handovers, chains' results, notices and cancels."""

import time
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from ...base.backoff import backoff
from ...base.errors import BrokerUnavailable, JitneyError
from ...config import ClientSettings
from .. import producer
from ..keys import Keys
from ..redis.calls import Call
from ..redis.connection import Connections
from ..redis.errors import OlderLayout
from . import deliveries, messages
from .deliveries import NoRoom
from .messages import Message, Outbox, Page

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.005, 0.25
_MAX_REMEMBERED = 10_000
_MIN_PAGES, _MIN_S = 100, 5.0
"""One delivery goes on until both are spent, since a page may hold one large result."""


class Forwarder:
    """Delivers what any queue has for other queues. Any number may work on one queue at once.

    A destination that is full or down holds up only its own outboxes, which are tried again later.
    """

    def __init__(
        self,
        settings: ClientSettings,
        lease_s: float = 10,
        migrate: Callable[[str], None] = lambda _: None,
        connections: Connections | None = None,
    ) -> None:
        """`migrate` is given a queue if that, or one that it sends to, has an older key layout.

        Forwarders may share their `connections`.
        """
        self._migrate = migrate
        self._connections = connections or Connections(settings.redis_url)
        self._lease_s, self._min_replicas = lease_s, settings.min_replicas
        self._failed_tries: dict[tuple[str, bytes], int] = {}
        """For each destination or outbox that is held up, the tries in a row that moved nothing."""
        self.trouble = ""
        """The last error of a destination. Whoever reports it empties it."""

    def deliver(self, queue: str) -> float:
        """Deliver what is due, and return the seconds until more is. It raises JitneyErrors."""
        keys, pages, end_at = Keys(queue), 0, time.monotonic() + _MIN_S
        take = messages.take(keys, self._lease_s)
        try:
            page: Page = self._connections[queue].call(take)
        except OlderLayout:
            self._migrate(queue)
            raise
        while page.outbox:
            acknowledge, pages = self.deliver_page(queue, page.outbox, page.messages), pages + 1
            # Not in one round trip with the take. If Redis lacked this script, both would be sent
            # again, and the outbox that the first take had leased would wait out its lease.
            self._connections[queue].call(acknowledge)
            if pages >= _MIN_PAGES and time.monotonic() >= end_at:
                return 0.0
            page = self._connections[queue].call(take)
        return page.due_in_s

    def deliver_page(self, source: str, outbox: Outbox, page: list[Message]) -> Call[None]:
        """Send a page to its destination. Returns the call that acknowledges what was taken."""
        keys = Keys(source)
        if not page:
            return messages.acknowledge(keys, outbox, 0)
        try:
            no_room = self._send(outbox.queue, self._call_for(source, outbox, page))
        except JitneyError as error:
            self.trouble, no_room = str(error), NoRoom(page[0].serial, True)
            if isinstance(error, OlderLayout):
                self._migrate(source)
        if not no_room:
            for held_up in (outbox.name, outbox.queue.encode()):
                self._failed_tries.pop((source, held_up), None)
            return messages.acknowledge(keys, outbox, page[-1].last_serial)
        held_up = outbox.queue.encode() if no_room.is_whole_queue else outbox.name
        pause_s = self._pause_for((source, held_up), has_moved=no_room.serial > page[0].serial)
        return messages.acknowledge(
            keys, outbox, no_room.serial - 1, pause_s, no_room.is_whole_queue
        )

    def survey(self, queue: str) -> list[str]:
        """The queue and its neighbours, which may have no worker to deliver for them."""
        return [queue, *self._connections[queue].call(messages.neighbours(Keys(queue)))]

    def close(self) -> None:
        self._connections.close()

    def _call_for(self, source: str, outbox: Outbox, page: list[Message]) -> Call[Any]:
        match outbox.kind:
            case "result":
                return deliveries.conclude(source, outbox, page)
            case "cancel":
                return deliveries.cancel(source, outbox, page)
            case "stage":
                entries = [
                    deliveries.next_stage(source, one) for one in self._going_on(source, page)
                ]
            case _:
                limits = self._connections[outbox.queue].call(producer.limits(Keys(outbox.queue)))
                entries = [deliveries.notices(source, one, limits.max_input_bytes) for one in page]
        return deliveries.admit(source, outbox, entries)

    def _going_on(self, source: str, handovers: list[Message]) -> Iterator[Message]:
        """Those whose chains have not been cancelled. Their origins learn where they are going."""
        for origin, some in groupby(handovers, lambda one: deliveries.origin_of(source, one).queue):
            yield from self._connections[origin].call(deliveries.advance(source, origin, [*some]))

    def _send(self, queue: str, call: Call[NoRoom | None]) -> NoRoom | None:
        connection = self._connections[queue]
        if not self._min_replicas:
            return connection.call(call)
        waits = producer.wait_for_replicas(Keys(queue), self._min_replicas)
        no_room, _, replicas = connection.pipeline([call, *waits])
        if replicas < self._min_replicas:
            raise BrokerUnavailable(
                f"only {replicas} of min_replicas = {self._min_replicas} replicas confirmed "
                f"what was sent to the queue {queue!r}"
            )
        return NoRoom(*no_room) if no_room else None

    def _pause_for(self, held_up: tuple[str, bytes], has_moved: bool) -> float:
        """It doubles with each try that moves nothing."""
        if (
            len(self._failed_tries) > _MAX_REMEMBERED
        ):  # Other forwarders have emptied those outboxes.
            self._failed_tries.clear()
        self._failed_tries[held_up] = 0 if has_moved else self._failed_tries.get(held_up, 0) + 1
        return backoff(self._failed_tries[held_up], _FIRST_PAUSE_S, _MAX_PAUSE_S)
