"""What Flower is told of tasks. Each step of a task is told once, by the bridge that knows of it.

A Celery task is received where its message is moved, under its own name; any other where it
starts, under its queue's. The worker that ran a task tells its end. A Celery task that ends
unrun is told of by the bridge that delivers the result.

A tenant that comes through another door never chose to be watched in Flower. So its inputs and
outputs show only as sizes, and its errors only as types.

The worker's loop only leaves notes here. The events are made in the thread that sends them.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from ...base.records import Ending, Failure, HeldTask
from ...broker import producer
from ...broker.celery.results import Reply
from ...broker.celery.tasks import is_of_messages
from ...broker.keys import Keys
from ...broker.redis.connection import Connection
from ...config import WorkerConfig
from ..messages import Message
from ..previews import preview, shorten, size_of
from ..servers import OUTAGES
from .events import Event, Events

_LINEAGE = ("root_id", "parent_id", "eta", "expires")
_WITHHELD = {"error": "...", "traceback": ""}
_MAX_LOOK_UPS, _MAX_OPEN = 500, 100_000


class TaskEvents:
    """Makes one queue's task events from the notes that the worker and the bridge leave."""

    def __init__(self, queue: str, config: WorkerConfig, events: Events, own: Connection) -> None:
        self._queue = queue
        self._keys = Keys(queue)
        self._connection = own
        self._instance_prefix = f"{config.settings.name}/"
        self._events = events
        self._event = events.event
        self._publisher = events.at_once
        self._open: dict[bytes, bool] = {}
        """The tasks that were told of as started and not yet as ended: whether each is Celery's."""
        self._astray: set[bytes] = set()

    def received(self, messages: list[Message], at: float) -> None:
        """From the intake's thread, and at once."""
        with contextlib.suppress(*OUTAGES):
            self._publisher.send("task.multi", [*self._received(messages, at)])

    def started(self, tasks: list[HeldTask]) -> None:
        weight = sum([len(task.input) for task in tasks])
        self._events.later(partial(self._started, tasks, time.time()), weight)

    def published(self, endings: Sequence[Ending]) -> None:
        outputs = [one.outcome for one in endings if not isinstance(one.outcome, Failure)]
        weight = sum(map(len, outputs)) + sum([len(one.task.input) for one in endings])
        self._events.later(partial(self._published, endings, time.time()), weight)

    def delivered(self, replies: list[Reply]) -> None:
        unrun = [(r.id, r.fields) for r in replies if r.envelope and "instance" not in r.fields]
        if unrun:
            now = time.time()
            self._events.later(lambda: (self._ended_in_redis(*one, now) for one in unrun))

    def still_running(self, tasks: Iterable[HeldTask]) -> None:
        """Now and then. A running task that is cancelled ends with no word to its worker."""
        self._events.later(partial(self._strays, {task.id for task in tasks}))

    def _received(self, messages: list[Message], at: float) -> Iterator[Event]:
        for task, shown, *_ in messages:
            yield self._event(
                "task-received",
                at,
                uuid=task.id,
                name=shown.get("shadow") or shown.get("task") or self._queue,
                args=shown.get("argsrepr", ""),
                kwargs=shown.get("kwargsrepr", ""),
                retries=0,
                routing_key=self._queue,
                **{name: shown[name] for name in _LINEAGE if name in shown},
            )

    def _started(self, tasks: list[HeldTask], at: float) -> Iterator[Event]:
        yield from self._introduce(tasks, at)
        for task in tasks:
            yield self._event("task-started", at, uuid=_text(task.id), retries=task.attempts)

    def _published(self, endings: Sequence[Ending], at: float) -> Iterator[Event]:
        yield from self._introduce([ending.task for ending in endings], at)
        for ending in endings:
            task, outcome, run = ending.task, ending.outcome, ending.run
            from_celery = self._open.pop(task.id, False)
            is_private = bool(task.tenant) and not from_celery
            if not isinstance(outcome, Failure):
                shown = size_of(outcome) if is_private else preview(outcome, task.codec)
                yield self._succeeded(task.id, shown, run.run_s if run else 0.0, at)
            elif not from_celery or (run and outcome.status == "error"):
                names = ("status", "code", "error", "error_type", "traceback")
                fields = {name: getattr(outcome, name) for name in names}
                yield self._failed(task.id, fields | (_WITHHELD if is_private else {}), at)

    def _introduce(self, tasks: list[HeldTask], at: float) -> Iterator[Event]:
        if len(self._open) > _MAX_OPEN:  # Their last events were dropped.
            self._open.clear()
        for task in [task for task in tasks if task.id not in self._open]:
            from_celery = self._open[task.id] = is_of_messages(task.entry)
            if not from_celery:
                shown = size_of(task.input) if task.tenant else preview(task.input, task.codec)
                yield self._event(
                    "task-received",
                    at,
                    uuid=_text(task.id),
                    name=self._queue,
                    args=f"({shown},)",
                    kwargs="{}",
                    routing_key=self._queue,
                )

    def _strays(self, running: set[bytes]) -> Iterator[Event]:
        # Twice in a row, since a task stops running a moment before its result is published.
        before, self._astray = self._astray, self._open.keys() - running
        ids = [*before & self._astray][:_MAX_LOOK_UPS]
        standings = self._connection.call(producer.look_up(self._keys, ids)) if ids else []
        for task_id, standing in zip(ids, standings, strict=False):
            if isinstance(standing, str):
                continue
            from_celery = self._open.pop(task_id)
            if standing is None:
                continue
            fields, output = standing
            # One that ran here is met only if its own event was dropped in an outage. A result
            # does not say whether it is a tenant's.
            ran_here = fields.get("instance", "").startswith(self._instance_prefix)
            if ran_here and fields["status"] == "ok":
                shown = size_of(output)
                yield self._succeeded(task_id, shown, int(fields["run_ms"]) / 1000, time.time())
            elif ran_here or not (from_celery or "instance" in fields):
                yield self._ended_in_redis(task_id, fields | _WITHHELD, time.time())

    def _ended_in_redis(self, task_id: bytes, fields: Mapping[str, str], at: float) -> Event:
        if "cached" in fields:
            return self._succeeded(task_id, "(from the cache)", 0.0, at)
        return self._failed(task_id, fields, at)

    def _succeeded(self, task_id: bytes, result: str, run_s: float, at: float) -> Event:
        return self._event("task-succeeded", at, uuid=_text(task_id), result=result, runtime=run_s)

    def _failed(self, task_id: bytes, fields: Mapping[str, str], at: float) -> Event:
        uuid, status = _text(task_id), fields["status"]
        if status in ("cancelled", "expired"):
            expired = status == "expired"
            return self._event(
                "task-revoked", at, uuid=uuid, expired=expired, terminated=False, signum=None
            )
        exception = f"{fields.get('error_type') or fields['code']}({shorten(fields['error'])!r})"
        traceback = fields.get("traceback", "")
        return self._event("task-failed", at, uuid=uuid, exception=exception, traceback=traceback)


def _text(task_id: bytes) -> str:
    return task_id.decode(errors="replace")
