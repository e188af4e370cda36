"""Takes one queue's results to Celery's backend, whichever worker made them.

A result is acknowledged only once it is stored and what follows it is sent. Until then it is
pending, and another bridge takes it over after a lease.
"""

from collections.abc import Callable
from typing import Any

from celery import states
from msgspec.structs import replace

from ..broker.celery import tasks as celery_tasks
from ..broker.celery.tasks import StoredResult
from ..broker.delivery.collector import Collector, Page, Reply
from ..broker.keys import Keys
from ..broker.redis.calls import command
from ..broker.redis.connection import Connection
from ..config import WorkerConfig
from .app.process import AppCanvas, AppProcess
from .canvas import Canvas, Origin
from .logs import warn_once
from .loops import Loop
from .messages import Request, read_request
from .outcomes import Outcome, extended, outcome_of, stored_form, unsendable
from .servers import OUTAGES, Servers


class Delivery(Loop):
    """The thread that delivers one queue's results, a page at a time."""

    def __init__(
        self,
        queue: str,
        config: WorkerConfig,
        servers: Servers,
        hostname: str,
        delivered: Callable[[list[Reply]], None],
        app_process: AppProcess | None = None,
    ) -> None:
        super().__init__("delivery", queue=queue)
        self._keys = Keys(queue)
        self._own, self._backend = (
            Connection(config.settings.redis_url, queue),
            Connection(servers.backend.url),
        )
        name, lease_s = config.settings.name, config.settings.lease_s
        self._collector = Collector(self._own, self._keys, name, lease_s, celery_tasks.REPLY)
        self._origin = Origin(hostname, queue, servers.expiry(config.queues[queue]))
        self._is_extended = servers.profile.result_extended
        self._broker = Connection(servers.broker.url)
        app: Any = servers.app()
        self._key_prefix: bytes = app.backend.task_keyprefix
        self._has_app = app_process is not None
        self._canvas = AppCanvas(app, app_process, queue) if app_process else Canvas(app)
        self._delivered = delivered

    def turn(self) -> None:
        self._collector.deliver_page(self._deliver, wait=True)

    def finish(self) -> None:
        """This may be the last worker, so the results that it has just made must not wait."""
        self._collector.deliver_rest(self._deliver)

    def _deliver(self, page: Page) -> None:
        put_off = self._store([reply for reply in page.replies if reply.request != b""])
        for reply in page.replies:
            if reply.request == b"":
                request = self._own.call(celery_tasks.request_of(self._keys, reply.id))
                put_off |= self._store([reply._replace(request=request)])
        done = [r for r in page.replies if r.request is not None and r.entry_id not in put_off]
        entry_ids = [entry_id for entry_id in page.entry_ids if entry_id not in put_off]
        self._collector.acknowledge(page.stream, entry_ids, [one.id for one in done])
        self._delivered(done)

    def _store(self, replies: list[Reply]) -> set[bytes]:
        """Store results and send what follows them. Returns the entries that must wait."""
        plain, in_canvas = [], []
        for reply in replies:
            request = read_request(reply.request or b"{}")
            is_stored = request.is_stored(succeeded=reply.fields["status"] == "ok")
            if not (is_stored or request.in_canvas):
                continue
            outcome = outcome_of(reply.fields, reply.output)
            try:
                stored = self._as_stored(reply.id, outcome, request)
            except (TypeError, ValueError, RecursionError) as error:
                outcome = unsendable(error)
                stored = self._as_stored(reply.id, outcome, replace(request, call=None))
            if request.in_canvas:
                in_canvas.append((reply, request, outcome))
            else:
                plain.append(stored)
        if plain:
            self._backend.pipeline([*celery_tasks.store(self._keys, plain)])
        return {task[0].entry_id for task in in_canvas if not self._conclude(*task)}

    def _as_stored(self, task_id: bytes, outcome: Outcome, request: Request) -> StoredResult:
        worker, queue, expiry = self._origin
        extra = extended(request, worker, queue) if self._is_extended else {}
        stored = stored_form(task_id.decode(errors="replace"), outcome, request, extra)
        kept_s = expiry.failure_s if outcome.state == states.FAILURE else expiry.result_s
        return StoredResult(self._key_prefix + task_id, stored, 1000 * kept_s)

    def _conclude(self, reply: Reply, request: Request, outcome: Outcome) -> bool:
        """False if it must wait. Its entry then stays pending, and comes again after a lease."""
        if request.errbacks and outcome.state == states.FAILURE and not self._has_app:
            fix = "set celery_app if an error callback takes (request, exc, traceback)"
            warn_once("celery_callback_sent_as_task", queue=self._keys.queue, fix=fix)
        try:
            if self._canvas.is_contested(request):
                return False
            if error_type := self._canvas.conclude(
                reply.id.decode(), request, outcome, self._origin
            ):
                self._log.warning("celery_canvas_broken", error_type=error_type)
        except OUTAGES as error:
            # Servers that answer have refused just this, and it must not hold up the rest.
            for connection in (self._broker, self._backend):
                connection.call(command("PING"))
            self._log.warning("celery_canvas_put_off", error_type=type(error).__name__)
            return False
        # At once, so that a kill sends at most this one task's links twice.
        self._collector.acknowledge(celery_tasks.REPLY, [], [reply.id])
        return True
