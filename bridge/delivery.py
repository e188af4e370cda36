"""Takes one queue's results to Celery's backend, whichever worker made them.

A result is acknowledged only once it is stored and what follows it is sent. Until then it
stays in an outbox, and another bridge takes it over after a lease.
"""

import time
from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from celery import states
from msgspec.structs import replace

from ..broker.celery import results
from ..broker.celery.results import Claim, Reply, StoredResult
from ..broker.keys import Keys
from ..broker.redis.calls import Call, command
from ..config import WorkerConfig
from .app.process import AppCanvas, AppProcess
from .logs import warn_once
from .loops import Loop
from .messages import Request, read_request
from .results.canvas import Canvas, Origin
from .results.outcomes import Outcome, extended, outcome_of, stored_form, unsendable
from .servers import OUTAGES, Servers
from .watch import Sleeper, Watch

_LAST_PAGES, _LAST_S = 100, 5.0
"""A stopping worker delivers until both are spent, since a page may hold one large result."""


class Delivery(Loop):
    """The thread that delivers one queue's results, a page at a time."""

    def __init__(
        self,
        queue: str,
        config: WorkerConfig,
        servers: Servers,
        watch: Watch,
        hostname: str,
        delivered: Callable[[list[Reply]], None],
        app_process: AppProcess | None = None,
    ) -> None:
        super().__init__("delivery", queue=queue)
        self._keys = Keys(queue)
        self._own, self._backend = servers.own[queue], servers.backend.connection
        self._watch, self._sleeper = watch, Sleeper([results.outboxes_key(self._keys)])
        self._lease_s = config.settings.lease_s
        self._claim: Claim | None = None
        self._origin = Origin(hostname, queue, servers.expiry(config.queues[queue]))
        self._is_extended = servers.profile.result_extended
        self._broker = servers.broker.connection
        app: Any = servers.delivery_app
        self._key_prefix: bytes = app.backend.task_keyprefix
        self._has_app = app_process is not None
        self._canvas = AppCanvas(app, app_process, queue) if app_process else Canvas(app)
        self._delivered = delivered

    def turn(self) -> None:
        with self._watch.place_for(self._sleeper) as may_wait:
            waits = [results.wait(self._keys)] if may_wait else []
            if self._deliver_page(*waits):
                self._sleeper.worked_at = time.monotonic()
            elif not may_wait:
                self._watch.sleep(self._sleeper)

    def finish(self) -> None:
        """This may be the last worker, so the results that it has just made must not wait."""
        pages, end_at = 1, time.monotonic() + _LAST_S
        while self._deliver_page() and (pages < _LAST_PAGES or time.monotonic() < end_at):
            pages += 1

    def _deliver_page(self, *before: Call[Any]) -> bool:
        """False if none was due. One that an outage has cut short goes on, if it is still ours."""
        if not (self._claim and self._acknowledge(self._claim, 0)):
            self._claim = None
            claim = results.claim(self._keys, self._lease_s)
            self._claim = self._own.pipeline([*before, claim])[-1]
        if not self._claim:
            return False
        self._deliver(self._claim)
        self._claim = None
        return True

    def _deliver(self, claim: Claim) -> None:
        for reply, request, outcome in self._store_plain(claim.replies):
            is_concluded = self._conclude(reply, request, outcome)
            # At once, so that a kill sends at most this one task's links twice.
            if not self._acknowledge(claim, reply.serial, puts_off=not is_concluded):
                return
        if claim.replies:
            self._acknowledge(claim, claim.replies[-1].serial)

    def _acknowledge(self, claim: Claim, through: int, puts_off: bool = False) -> bool:
        """Take results out of the claim. False if the rest is gone, or another bridge has it."""
        count = bisect_right(claim.replies, through, key=attrgetter("serial"))
        call = results.acknowledge(self._keys, claim, through, self._lease_s, puts_off)
        is_ours = self._own.call(call)
        self._delivered(claim.replies[: count - puts_off])
        del claim.replies[:count]
        return is_ours

    def _store_plain(self, replies: list[Reply]) -> list[tuple[Reply, Request, Outcome]]:
        """Store the results that nothing follows, and return the others."""
        plain, in_canvas = [], []
        for reply in replies:
            request = read_request(reply.envelope)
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
                request.address = f"{reply.entry}.{reply.offset}"
                in_canvas.append((reply, request, outcome))
            else:
                plain.append(stored)
        if plain:
            self._backend.pipeline([*results.store(self._keys, plain)])
        return in_canvas

    def _as_stored(self, task_id: bytes, outcome: Outcome, request: Request) -> StoredResult:
        worker, queue, expiry = self._origin
        extra = extended(request, worker, queue) if self._is_extended else {}
        stored = stored_form(task_id.decode(errors="replace"), outcome, request, extra)
        kept_s = expiry.failure_s if outcome.state == states.FAILURE else expiry.result_s
        return StoredResult(self._key_prefix + task_id, stored, kept_s)

    def _conclude(self, reply: Reply, request: Request, outcome: Outcome) -> bool:
        """False if it must be put off."""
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
        return True
