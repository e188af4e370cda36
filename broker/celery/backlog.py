"""Finds the messages that wait in Celery's lists, for those who have not imported the Celery app.

The app may choose the broker and name the lists. So its workers leave a note in the queue's state.
The note has no address and no login: a reader goes only to servers that its own settings name.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import msgspec

from ...base.errors import JitneyError
from ...config import ClientSettings
from ..keys import Keys
from ..redis.calls import Call, command
from ..redis.connection import Connection
from ..redis.url import RedisUrl
from .lists import DEFAULT_NAMING, ListNaming, Lists

_FIELD = "celery_backlog"


class BacklogNote(msgspec.Struct, frozen=True):
    """What a queue's workers say of Celery's lists."""

    naming: ListNaming = DEFAULT_NAMING
    celery_tasks: tuple[str, ...] = ()
    """If there are any, the messages of other tasks are not this queue's."""
    database: int | None = None
    """The broker's, if that is another database of jitney's own server."""
    counted: int | None = None
    """If the broker is another server: the messages that a worker last counted there."""


def publish(keys: Keys, note: BacklogNote) -> Call[Any]:
    return command("HSET", keys.state, _FIELD, msgspec.json.encode(note))


def count(broker: Connection, queues: Sequence[Lists], retry_s: float = 0) -> list[int]:
    """The messages of each queue, in one round trip."""
    calls = [command("LLEN", key) for lists in queues for key in lists.keys]
    lengths = iter(broker.pipeline(calls, retry_s))
    return [sum(islice(lengths, len(lists.keys))) for lists in queues]


class Backlog:
    """One queue's messages that no worker has admitted yet. `own` connects to its Redis."""

    def __init__(
        self, settings: ClientSettings, keys: Keys, own: Connection, retry_s: float
    ) -> None:
        if settings.celery_broker_url:
            RedisUrl(settings.celery_broker_url, "celery_broker_url")  # An error names the setting.
        self._settings, self._keys, self._own, self._retry_s = settings, keys, own, retry_s
        self._connections: dict[str, Connection] = {}

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def count(self) -> int:
        note = self.note()
        if note.counted is not None and not self._settings.celery_broker_url:
            return note.counted
        broker = self.broker(note)
        if broker.topology.kind == "cluster":
            return 0
        return count(broker, [Lists(self._keys.queue, note.naming)], self._retry_s)[0]

    def note(self) -> BacklogNote:
        stored = self._own.call(command("HGET", self._keys.state, _FIELD), self._retry_s)
        return msgspec.json.decode(stored or b"{}", type=BacklogNote)

    def broker(self, note: BacklogNote) -> Connection:
        """Raises JitneyError if the settings do not say where it is."""
        if not (url := self._settings.celery_broker_url):
            if note.counted is not None:
                raise JitneyError(
                    f"Celery's messages for {self._keys.queue!r} wait on another server than "
                    "redis_url; set celery_broker_url to that broker"
                )
            if note.database is None:
                return self._own
            # The first db in a query outranks the database in the path.
            server, _, query = self._settings.redis_url.strip().partition("?")
            url = f"{server}?db={note.database}&{query}"
        if url not in self._connections:
            self._connections[url] = Connection(url)
        return self._connections[url]
