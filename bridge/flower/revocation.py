"""Celery's revoke, on one queue. It holds wherever the task is, even if it has yet to come."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ...broker import producer
from ...broker.celery import tasks as celery_tasks
from ...broker.keys import Keys
from ...broker.redis.calls import Call, T, pages
from ...broker.redis.connection import Connection
from ..messages import MAX_ID_BYTES, stamp_digests

_MAX_LISTED = 1000


class Revocation:
    """Revokes one queue's tasks, and lists those that were."""

    def __init__(self, queue: str, connection: Connection) -> None:
        self._keys = Keys(queue)
        self._connection = connection

    def revoke(self, ids: Sequence[bytes], terminate: bool) -> None:
        """As in Celery, a running task goes on unless it is to be terminated."""
        for page in pages([one for one in ids if len(one) <= MAX_ID_BYTES], len):
            # Remembered first: a message admitted before that is found by the cancel.
            if self._connection.call(celery_tasks.remember_revoked(self._keys, page)):
                celery_tasks.sweep(self._keys, self._connection.call, terminate, ids=page)
            self._cancel(page, terminate)

    def revoke_stamped(self, stamps: Mapping[str, Any], terminate: bool) -> None:
        """Revoke each task that has any of these values under its header."""
        digests = stamp_digests(stamps)
        for page in pages(digests, len):
            self._connection.call(celery_tasks.remember_revoked_stamps(self._keys, page))
        celery_tasks.sweep(self._keys, self._connection.call, terminate, stamps=digests)

    def revoked(self) -> list[bytes]:
        return self._connection.call(celery_tasks.revoked(self._keys, _MAX_LISTED))

    def _cancel(self, ids: Sequence[bytes], terminate: bool) -> None:
        if doomed := ids if terminate else self._unstarted(ids):
            list(producer.for_each(doomed, partial(self._ask, producer.cancel)))

    def _unstarted(self, ids: Sequence[bytes]) -> list[bytes]:
        states = producer.for_each(ids, partial(self._ask, producer.look_up))
        return [i for i, state in zip(ids, states, strict=True) if state in ("waiting", "delayed")]

    def _ask(self, make: Callable[[Keys, Sequence[bytes]], Call[T]], ids: Sequence[bytes]) -> T:
        return self._connection.call(make(self._keys, ids))
