"""Migrates queues: when one may begin, and in what order its data is moved."""

import json
import re
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec

from ...base.options import as_text
from ...config import ClientSettings, QueueSettings
from ..keys import Keys
from ..limits import Limits, decode_limits, limits_of
from ..redis.calls import command
from ..redis.connection import Connections
from ..redis.scripts import script
from . import celery, jobs, layout_1, outboxes, results, tasks
from .steps import Overtaken, Steps

_WAIT_S = 0.3
_CLEARED = "migration_cleared"
"""A field of the state: the keys whose names the new layout uses too have been deleted."""
_REUSED = (b"delayed", b"instances", b"leases", b"idle", b"throttled", b"signals")
_OLD_FIELDS = ("flow", "serial", "packed_rows", "fed_rows", "unfed_rows", "reindex_from")
_OLD_KEY = re.compile(
    rb"(task|pack|states|tenants|tally|pull|recalls|standing|celery:refused):"
    rb"|received:[^ ]+ \{to\}|results:\{(py|open|to|celery)\}|job:\w+:(inputs|fed)\Z"
    rb"|(line|parked|expiries|running|unstarted|marks|streaming|aimed|batch_keys|packs|dead"
    rb"|routes|away|deliveries|workers|versions|reload|orders|reserved|instances:since"
    rb"|standing|tally|jobs:(active|fed|unfed)|celery:requests)\Z"
)


class Progress(NamedTuple):
    """What has become of a queue."""

    queue: str
    state: Literal["waiting", "migrating", "migrated"]
    workers: tuple[str, ...] = ()
    """The live workers of an older version, for which it is waiting."""

    @property
    def reason(self) -> str:
        """Why it is waiting, and what to do about it."""
        return (
            f"the queue {self.queue!r} cannot be migrated while an older jitney serves it; "
            f"waiting for {', '.join(map(repr, self.workers))} to stop"
        )


def migrate(settings: ClientSettings, queues: Iterable[str]) -> Iterator[Progress]:
    """Migrate those of the queues that need it, and the queues that their chains reach.

    This waits while any of them has a live worker of an older version. It may be killed at any
    point, and any number may run at once. It raises JitneyErrors.
    """
    with closing(Connections(settings.redis_url)) as connections:
        runner, left, seen = _Runner(connections, settings), set(queues), set[str]()
        while left:
            related = runner.with_neighbours(left)
            # An old worker also delivers for its queue's neighbours, so all of them must have gone.
            for queue in related:
                yield from runner.await_workers(queue, stamp=False)
            seen |= left | set(related)
            for queue in related:
                left |= yield from runner.migrate(queue)
            left -= seen


class _Runner:
    """The calls of one migration."""

    def __init__(self, connections: Connections, settings: ClientSettings) -> None:
        self._connections, self._settings = connections, settings
        self._retry_s = settings.redis_outage_s

    def with_neighbours(self, queues: set[str]) -> list[str]:
        """Those that need a migration, of these queues and all that they exchange results with."""
        left, seen = set(queues), set()
        while left:
            seen.add(queue := left.pop())
            # The second are streams of layout 1, and the third are destinations of the present one.
            names = self._members(queue, "neighbours") + [
                member.split(b" ")[1]
                for index in ("deliveries", "outboxes")
                for member in self._members(queue, index)
            ]
            left |= {layout_1.queue_named(as_text(name)) for name in names} - seen
        return [queue for queue in sorted(seen) if self._begin(queue, stamp=False)]

    def await_workers(self, queue: str, stamp: bool) -> Generator[Progress, None, int | None]:
        """Returns the steps that have been made, or None if the queue has been migrated."""
        told: tuple[str, ...] = ()
        while (found := self._begin(queue, stamp)) and found[1]:
            if (names := tuple(sorted({one.split()[0].decode() for one in found[1]}))) != told:
                told = names
                yield Progress(queue, "waiting", names)
            time.sleep(_WAIT_S)
        return found[0] if found else None

    def migrate(self, queue: str) -> Generator[Progress, None, set[str]]:
        """Returns the queues that its tasks will send results to."""
        reached: set[str] = set()
        made = yield from self.await_workers(queue, stamp=True)
        yield Progress(queue, "migrating")
        while made is not None:
            steps = Steps(self._connections, queue, made, self._retry_s)
            try:
                _move_all(steps, self._settings)
                made = None
            except Exception as error:
                # What another migration has changed meanwhile may be unreadable as the old layout.
                if not (isinstance(error, Overtaken) or steps.is_overtaken()):
                    raise
                made = self._await_rival(queue)
            reached |= steps.reached
        yield Progress(queue, "migrated")
        return reached

    def _await_rival(self, queue: str) -> int | None:
        """Wait until another migration has finished, or makes no more steps."""
        last = None
        while (found := self._begin(queue, stamp=True)) and found != last:
            last = found
            time.sleep(_WAIT_S)
        return found[0] if found else None

    def _begin(self, queue: str, stamp: bool) -> Any:
        call: Any = script("migrations/begin", Keys(queue), {"stamp": stamp})
        return self._connections[queue].call(call, self._retry_s)

    def _members(self, queue: str, name: str) -> Any:
        call = command("ZRANGE", Keys(queue).prefix + name, 0, -1)
        return self._connections[queue].call(call, self._retry_s)


def _move_all(steps: Steps, settings: ClientSettings) -> None:
    """Each part deletes what it has moved, so after a kill they can all be run again."""
    for move in (
        partial(_clear, settings=settings),
        outboxes.move_deliveries,
        celery.move_results,
        jobs.move_jobs,
        jobs.collect_results,
        tasks.move_tasks,
        outboxes.move_chains,
        results.move_dead_letters,
        _sweep,
    ):
        move(steps)
        steps.commit()
    steps.write("HDEL", steps.key(b"state"), "migrating", "migration_steps", _CLEARED)
    steps.commit()


def _clear(steps: Steps, settings: ClientSettings) -> None:
    """Delete the indexes whose names are used again, and move the queue's settings."""
    state = steps.key(b"state")
    is_cleared, limits = steps.read("HMGET", state, _CLEARED, "limits")
    if is_cleared:
        return
    for names in steps.names(b"lane:"):
        for name in names:
            steps.write("UNLINK", steps.key(name))
            steps.may_commit()
    for setting in (b"weight", b"rate"):
        for page in steps.fields("HSCAN", setting + b"s"):
            for tenant, value in page.items():
                steps.write("HSET", steps.key(b"tenant_settings"), setting + b" " + tenant, value)
                steps.write("HDEL", steps.key(setting + b"s"), tenant)
                steps.may_commit()
    has_bridge = limits and json.loads(limits)["celery"]
    celery.remember_moving(steps, (has_bridge and settings.celery_broker_url) or settings.redis_url)
    if limits:  # Those of version 0.1.0 lack some fields.
        defaults = msgspec.structs.asdict(limits_of(QueueSettings()))
        known = {name: value for name, value in json.loads(limits).items() if name in defaults}
        known["max_dead_bytes"] = 2**40  # None is dropped before a worker states its own bound.
        steps.write("HSET", state, "limits", msgspec.json.encode(Limits(**defaults | known)))
    tally = steps.read("HGETALL", steps.key(b"tally"))
    for status, count in zip(tally[::2], tally[1::2], strict=True):
        steps.write("HSET", state, b"tally:" + status, count)
    steps.write("UNLINK", *map(steps.key, _REUSED))
    steps.write("HDEL", state, *_OLD_FIELDS)
    steps.write("HSET", state, _CLEARED, 1)


def _sweep(steps: Steps) -> None:
    """Move the results, which only a scan finds, and delete all else that is left of layout 1."""
    stored = steps.read("HGET", steps.key(b"state"), "limits")
    limits = decode_limits(stored) if stored else limits_of(QueueSettings())
    for page in steps.names():
        names = [*filter(_OLD_KEY.match, page)]
        expires = steps.now_ms() + limits.result_ttl_ms
        results.move_records(steps, [name[5:] for name in names if name.startswith(b"task:")])
        for name in names:
            if name.startswith(b"pack:"):
                results.move_pack_results(steps, name[5:], expires)
            elif name.startswith(b"received:"):
                outboxes.forget_received(steps, name)
            elif not name.startswith(b"task:"):
                steps.write("UNLINK", steps.key(name))
            steps.may_commit()
