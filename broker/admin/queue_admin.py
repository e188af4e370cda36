"""What an operator asks of Redis: the state of queues, orders to workers, and dead letters."""

import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from ...base.errors import JitneyError
from ...base.records import Reload, ScaleOrder, WorkerCounts
from ...config import ClientSettings, load_client
from ..celery.backlog import Backlog
from ..limits import TENANT_TABLES, Limits, decode_limits
from ..redis.calls import Call, command, scan_all
from ..redis.scripts import script
from ..tenants import Tenant, read_tenants
from .dead_letters import DeadLetter, DeadLetters
from .figures import DeadFigures, Figures, ReloadProgress
from .session import AdminSession

_RELOAD_SHOWN_S = 24 * 3600


class QueueAdmin(AdminSession):
    """An operator's view of one queue. Unless it is `patient`, an outage raises at once.

    A caller that has loaded its settings passes them. With a URL, the rest are loaded here.
    """

    def __init__(
        self, where: ClientSettings | str | None, queue: str, patient: bool = True
    ) -> None:
        settings = where if isinstance(where, ClientSettings) else load_client(where)
        super().__init__(settings, queue, patient)
        self._celery = settings.celery
        self._backlog = Backlog(settings, self._keys, self._connection, self._retry_s)
        self.dead = DeadLetters(self._keys, self._call)

    def close(self) -> None:
        super().close()
        self._backlog.close()

    def figures(self) -> Figures:
        """The answer of admin/count.lua, with Celery's messages added to `waiting`."""
        reply: list[Any] = self._call(script("admin/count", self._keys))
        counts, limits = msgspec.json.decode(reply[0]), decode_limits(reply[2])
        waiting = counts["waiting"] + self.count_celery_messages(limits)
        live = {
            name: msgspec.json.decode(text, type=WorkerCounts) for name, text in sorted(reply[1])
        }
        return Figures(
            waiting=waiting,
            **{name: counts[name] for name in ("running", "deferred", "delayed", "held")},
            **{name: counts[name] for name in ("sharing", "cache_hits", "cache_bytes")},
            dead_letters=DeadFigures(**counts["dead_letters"]),
            oldest_wait_s=counts["oldest_wait_ms"] / 1000,
            workers=live,
            now=counts["now_ms"] / 1000,
            exists=counts["exists"] or waiting > 0,
            paused=counts["paused"],
            limits=limits,
            arrivals_per_s=counts.get("arrivals_per_s"),
            done_per_s=counts.get("done_per_s"),
            failed_per_s=counts.get("failed_per_s"),
        )

    def count_celery_messages(self, limits: Limits) -> int:
        """Those not yet admitted, if the queue's workers or the settings here say `celery`."""
        return self._backlog.count() if limits.celery or self._celery else 0

    def tenants(self, now: float) -> dict[bytes, Tenant]:
        """Those that have tasks, or had some lately. `now` is on Redis's clock."""
        return read_tenants(self._read_hash(self._keys.tenants), 1000 * now)

    def tenant_tables(self, limits: Limits) -> dict[str, dict[bytes, float]]:
        """Each setting that names tenants, where these limits put it in force."""
        in_force = limits.weighted or limits.tenant_rates or limits.budget_period
        stored = sorted(self._read_hash(self._keys.tenant_settings).items()) if in_force else []

        def table(start: bytes) -> dict[bytes, float]:
            return {name[len(start) :]: float(n) for name, n in stored if name.startswith(start)}

        return {setting: table(f"{word} ".encode()) for setting, word in TENANT_TABLES.items()}

    def ended_so_far(self) -> int:
        """How many tasks have ended, over all workers. Its growth is the queue's rate."""
        return int(self._call(command("HGET", self._keys.state, "ended")) or 0)

    def pause(self, paused: bool) -> None:
        """Pause the queue for all workers, or resume it."""
        self._call(script("admin/pause", self._keys, {"paused": paused}))

    def find_worker(self, name: str) -> bytes:
        """The name under which Redis knows the live worker of that name."""
        workers = self.figures().workers
        consumers = [consumer for consumer, worker in workers.items() if worker.name == name]
        if not consumers:
            live = ", ".join(worker.name for worker in workers.values()) or "none"
            raise JitneyError(
                f"no worker named {name!r} serves the queue {self._keys.queue!r}; "
                f"those that do: {live}"
            )
        return max(consumers)  # A restarted worker's predecessor is listed until its lease ends.

    def pending_order(self, consumer: bytes) -> ScaleOrder | None:
        stored = self._call(command("HGET", self._keys.worker(consumer), "order"))
        return msgspec.json.decode(stored, type=ScaleOrder) if stored else None

    def order(self, consumer: bytes, devices: tuple[str, ...]) -> ScaleOrder:
        order = ScaleOrder(secrets.token_hex(8), devices)
        self._call(script("admin/order", self._keys, None, (consumer, msgspec.json.encode(order))))
        return order

    def reload(self, model: str = "", model_version: str = "") -> str:
        """Order every live worker to replace its instances. Returns the reload's id."""
        reload_id, queue = secrets.token_hex(8), repr(self._keys.queue)
        args = {"id": reload_id, "model": model, "model_version": model_version}
        order: Call[bytes] = script("admin/reload", self._keys, args)
        if self._call(order) == b"no_worker":
            raise JitneyError(f"no live worker serves the queue {queue}, so none can reload")
        return reload_id

    def reload_progress(self) -> ReloadProgress | None:
        """The last reload, if it has made a step within a day."""
        figures = self.figures()  # First, so that a worker that ends and leaves is not called gone.
        stored, at_ms = self._call(command("HMGET", self._keys.state, "reload", "reload_at"))
        if not stored or figures.now - int(at_ms) / 1000 > _RELOAD_SHOWN_S:
            return None
        return ReloadProgress(msgspec.json.decode(stored, type=Reload), figures.workers)

    def dead_letters(self) -> Iterator[DeadLetter]:
        """All that are there now, oldest first."""
        return self.dead.read(self.dead.heads())

    def _read_hash(self, key: str) -> dict[bytes, bytes]:
        """Read it in pages, so that Redis serves others in between, however long it is."""
        fields: dict[bytes, bytes] = {}
        for flat in scan_all(lambda at: self._call(command("HSCAN", key, at, "COUNT", 1000))):
            fields.update(zip(flat[::2], flat[1::2], strict=True))
        return fields
