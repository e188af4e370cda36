"""What an operator asks of Redis: the state of queues, orders to workers, and dead letters."""

import heapq
import secrets
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ..base.errors import JitneyError, TaskRejected
from ..base.records import Reload, ScaleOrder, WorkerCounts
from ..config import ClientSettings, load_client
from .celery.backlog import Backlog
from .figures import Figures, Limits, ReloadProgress
from .keys import Keys
from .redis.calls import Call, T, command, scan_all
from .redis.connection import Connection
from .redis.scripts import script
from .wire import read_body, read_fields, rejection


class DeadLetter(NamedTuple):
    """A task that used up its attempts, with the result that it ended in."""

    entry_id: bytes
    id: str
    input: bytes
    codec: str
    tenant: str
    result: dict[str, str]


class QueueAdmin:
    """An operator's view of one queue. Unless it is `patient`, an outage raises at once.

    A caller that has loaded its settings passes them. With a URL, the rest are loaded here.
    """

    def __init__(
        self, where: ClientSettings | str | None, queue: str, patient: bool = True
    ) -> None:
        settings = where if isinstance(where, ClientSettings) else load_client(where)
        self._keys = Keys(queue)
        self._connection = Connection(settings.redis_url, queue)
        self._retry_s = settings.redis_retry_s if patient else 0
        self._celery = settings.celery
        self._backlog = Backlog(settings, self._keys, self._connection, self._retry_s)

    def close(self) -> None:
        self._connection.close()
        self._backlog.close()

    def figures(self) -> Figures:
        reply: list[Any] = self._call(script("admin/count", self._keys))
        waiting, running, deferred, delayed, dead, oldest_ms, listed, stored, encoded = reply
        limits, rest = msgspec.json.decode(stored, type=Limits), msgspec.json.decode(encoded)
        waiting += self.count_celery_messages(limits)
        live = {name: msgspec.json.decode(text, type=WorkerCounts) for name, text in sorted(listed)}
        return Figures(
            *(waiting, running, deferred, delayed, dead, oldest_ms / 1000, live),
            now=rest["now_ms"] / 1000,
            exists=rest["exists"] or waiting > 0,
            paused=rest["paused"],
            limits=limits,
            arrivals_per_s=rest.get("arrivals_per_s"),
            done_per_s=rest.get("done_per_s"),
        )

    def count_celery_messages(self, limits: Limits) -> int:
        """Those not yet admitted, if the queue's workers or the settings here say `celery`."""
        return self._backlog.count() if limits.celery or self._celery else 0

    def most_waiting(self, count: int) -> dict[bytes, int]:
        """The tenants with the most admitted tasks that have not started, the largest first."""
        tenants = Counter[bytes]()
        for key in (self._keys.unstarted, self._keys.unfed):
            tenants.update({name: int(tasks) for name, tasks in self._read_hash(key).items()})
        largest = heapq.nsmallest(count, tenants, key=lambda name: (-tenants[name], name))
        return {name: tenants[name] for name in largest}

    def tenant_tables(self, limits: Limits) -> tuple[dict[bytes, float], dict[bytes, float]]:
        """The tenants' weights and their rate limits, where these limits put them in force."""

        def read(key: str, in_force: bool) -> dict[bytes, float]:
            table = self._read_hash(key) if in_force else {}
            return {name: float(table[name]) for name in sorted(table)}

        keys = self._keys
        return read(keys.weights, limits.weighted), read(keys.rates, limits.tenant_rates)

    def ended_so_far(self) -> int:
        """How many tasks have ended, over all workers. Its growth is the queue's rate."""
        return int(self._call(command("HGET", self._keys.state, "ended")) or 0)

    def pause(self, paused: bool) -> None:
        """Pause the queue for all workers, or resume it."""
        self._call(script("admin/pause", self._keys, (int(paused),)))

    def find_worker(self, name: str) -> bytes:
        """The holder name of the live worker of that name."""
        workers = self.figures().workers
        holders = [holder for holder, worker in workers.items() if worker.name == name]
        if not holders:
            live = ", ".join(worker.name for worker in workers.values()) or "none"
            raise JitneyError(
                f"no worker named {name!r} serves the queue {self._keys.queue!r}; "
                f"those that do: {live}"
            )
        return max(holders)  # A restarted worker's predecessor is listed until its lease ends.

    def pending_order(self, holder: bytes) -> ScaleOrder | None:
        stored = self._call(command("HGET", self._keys.orders, holder))
        return msgspec.json.decode(stored, type=ScaleOrder) if stored else None

    def order(self, holder: bytes, devices: tuple[str, ...]) -> ScaleOrder:
        order = ScaleOrder(secrets.token_hex(8), devices)
        self._call(script("admin/order", self._keys, (holder, msgspec.json.encode(order))))
        return order

    def reload(self, model: str = "", model_version: str = "") -> str:
        """Order every live worker to replace its instances. Returns the reload's id."""
        reload_id, queue = secrets.token_hex(8), repr(self._keys.queue)
        order: Call[bytes] = script("admin/reload", self._keys, (reload_id, model, model_version))
        if self._call(order) == b"no_worker":
            raise JitneyError(f"no live worker serves the queue {queue}, so none can reload")
        return reload_id

    def reload_progress(self) -> ReloadProgress | None:
        """The last reload, which is kept for a day."""
        live = self.figures().workers  # First, so that one who ends and leaves is not seen as gone.
        stored = self._call(command("GET", self._keys.reload))
        return ReloadProgress(msgspec.json.decode(stored, type=Reload), live) if stored else None

    def dead_letters(self) -> Iterator[DeadLetter]:
        """Those there now, oldest first; a retried one that dies again is not met twice."""
        self.figures()  # Refuses a newer layout.
        dead = self._keys.dead
        start, newest = b"-", self._call(command("XREVRANGE", dead, "+", "-", "COUNT", 1))
        while newest and (
            entries := self._call(command("XRANGE", dead, start, newest[0][0], "COUNT", 16))
        ):
            yield from map(_dead_letter, entries)
            start = b"(" + entries[-1][0]

    def revive(self, letter: DeadLetter) -> str:
        """Admit the letter's task again, and return its new id. Raises TaskRejected."""
        if letter.result["code"] == "invalid_task":
            raise TaskRejected("it is a malformed message; send it again mended, and purge it")
        new_id = secrets.token_hex(16)
        revive: Call[list[bytes]] = script("admin/revive", self._keys, (letter.entry_id, new_id))
        if refusal := self._call(revive):
            raise rejection(*(text.decode(errors="replace") for text in refusal))
        return new_id

    def purge(self, letter: DeadLetter) -> bool:
        return bool(self._call(command("XDEL", self._keys.dead, letter.entry_id)))

    def _read_hash(self, key: str) -> dict[bytes, bytes]:
        """Read it in pages, so that Redis serves others in between, however long it is."""
        fields: dict[bytes, bytes] = {}
        for flat in scan_all(lambda at: self._call(command("HSCAN", key, at, "COUNT", 1000))):
            fields.update(zip(flat[::2], flat[1::2], strict=True))
        return fields

    def _call(self, call: Call[T]) -> T:
        return self._connection.call(call, self._retry_s)


def _dead_letter(entry: list[Any]) -> DeadLetter:
    entry_id, (_, body, _, _, _, result) = entry
    terms, task_id, payload = read_body(body)
    names = task_id.decode(errors="replace"), terms.tenant.decode(errors="replace")
    return DeadLetter(entry_id, names[0], payload, terms.codec, names[1], read_fields(result))
