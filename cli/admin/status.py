"""jitney status: reads the state of queues, once or each second."""

import heapq
import json
import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from ...base.errors import BrokerUnavailable
from ...base.options import PRIORITIES
from ...base.records import Hold, LatencyReport
from ...broker.admin.discovery import find_queues
from ...broker.admin.figures import Figures, ReloadProgress
from ...broker.admin.queue_admin import QueueAdmin
from ...broker.limits import Limits
from ...broker.redis.calls import command
from ...broker.redis.connection import Connection
from ...broker.redis.errors import NewerLayout, OlderLayout, RedisNotReady, ScriptFailed
from ...broker.tenants import Tenant
from ...config import ClientSettings, load_client
from ..arguments import RedisUrl, queue_name
from .status_table import COUNTS, SHARES, State, render, warnings

app = typer.Typer()

_REFRESH_S, _RESCAN_S = 1.0, 15.0
_TENANTS_BY = {"waiting": 20, "device_share": 5, "failure_share": 5}
"""So many tenants are listed for having the most of each."""


class Seen(NamedTuple):
    """Each queue's state as --json prints it, and the names of those that do not exist."""

    states: dict[str, State]
    missing: list[str]
    errors: list[str]
    """Why each of the queues that have no state here cannot be read."""


@app.command()
def status(
    queues: Annotated[
        list[str] | None, typer.Argument(metavar="[QUEUE]...", help="Default: all that Redis has.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh each second.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Show each queue's tasks, pace, tenants, workers and limits."""
    settings, named = load_client(redis_url), list(map(queue_name, queues or []))
    console = Console()
    if watch and console.is_terminal and not as_json:
        with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
            for seen in _watch(settings, named):
                if isinstance(seen, str):
                    live.update(Text(seen), refresh=True)
                else:
                    above = map(Text, warnings(seen.missing, seen.errors))
                    live.update(Group(*above, render(*seen)), refresh=True)
        return
    warned: list[str] = []
    with suppress(KeyboardInterrupt):
        for seen in _watch(settings, named) if watch else [_once(settings, named)]:
            if isinstance(seen, str):
                typer.echo(seen, err=True)
                continue
            if as_json:
                typer.echo(json.dumps({"queues": seen.states}))
            else:
                console.print(render(*seen))
            lines = warnings(seen.missing, seen.errors)
            if lines and lines != warned:
                typer.echo("\n".join(lines), err=True)
            warned = lines
            if seen.errors and not watch:
                raise typer.Exit(1)


def _once(settings: ClientSettings, named: list[str]) -> Seen:
    with closing(
        Connection(settings.redis_url)
    ) as connection:  # The scan would not wait for a load.
        connection.call(command("PING"), settings.redis_retry_s)
    return _states(settings, named or find_queues(settings.redis_url), patient=True)


def _states(settings: ClientSettings, queues: list[str], patient: bool = False) -> Seen:
    seen = Seen({}, [], [])
    for queue in queues:
        with closing(QueueAdmin(settings, queue, patient)) as admin:
            try:
                figures = admin.figures()
            except (OlderLayout, NewerLayout, ScriptFailed) as error:
                seen.errors.append(str(error))
                continue
            seen.states[queue] = _state(admin, figures)
        if not figures.exists:
            seen.missing.append(queue)
    return seen


def _state(admin: QueueAdmin, figures: Figures) -> State:
    workers = figures.workers.values()
    instances = [
        {"id": one.id, "device": one.device, "consumers": one.consumers}
        | {"running_for_s": _rounded(figures.running_for_s(one))}
        | {"model_version": one.model_version or None}
        for worker in workers
        for one in worker.instances
    ]
    return {name: getattr(figures, name) for name in (*COUNTS, "oldest_wait_s", "paused")} | {
        "instances": instances,
        "loading": sum(worker.loading for worker in workers),
        "workers": [
            {"name": worker.name, "version": worker.version, "paused": worker.paused}
            | {"unloaded": worker.unloaded, "error": worker.error or None}
            | {"hold": _hold(worker.hold, figures.now), "requests_per_s": worker.pace or None}
            for worker in workers
        ],
        "unloaded": figures.is_unloaded,
        "model_versions": figures.model_versions,
        "reload": _reload(admin.reload_progress()),
        "cache": _cache(figures),
        "limits": _limits(admin, figures.limits),
        "tenants": _tenants(admin.tenants(figures.now)),
        "latency": {one.name: _latency(one.latency) for one in workers if one.latency},
        "arrivals_per_s": _rounded(figures.arrivals_per_s),
        "done_per_s": _rounded(figures.done_per_s),
        "failed_per_s": _rounded(figures.failed_per_s),
        "dead_bytes": figures.dead_letters.bytes,
        "dead_dropped": figures.dead_letters.dropped,
        "drain_s": _rounded(figures.drain_s),
    }


def _tenants(tenants: dict[bytes, Tenant]) -> dict[str, State]:
    states = {name: tenant._asdict() for name, tenant in sorted(tenants.items())}
    listed: dict[bytes, State] = {}
    for figure, count in _TENANTS_BY.items():
        having = [(name, state) for name, state in states.items() if state[figure]]
        listed.update(heapq.nlargest(count, having, key=lambda one: one[1][figure]))
    return {
        _text(name): state | {share: _rounded(state[share]) for share in SHARES}
        for name, state in listed.items()
    }


def _latency(report: LatencyReport) -> State:
    return {
        "target_ms": report.target_ms,
        "priority": None if report.priority is None else PRIORITIES[report.priority],
        "p95_ms": report.p95_ms,
        "batch_size": report.batch_size,
        "obstacle": report.obstacle or None,
    }


def _cache(figures: Figures) -> State | None:
    if not (limits := figures.limits).cache_ttl_ms:
        return None
    counts = {"hits": figures.cache_hits, "sharing": figures.sharing, "bytes": figures.cache_bytes}
    return counts | {"max_bytes": limits.max_cache_bytes, "ttl_s": limits.cache_ttl_ms / 1000}


def _hold(hold: Hold | None, now: float) -> State | None:
    if not hold:
        return None
    retry_after_s = hold.until - now if hold.until > now else None
    times = {"for_s": _rounded(max(0, now - hold.since)), "retry_after_s": _rounded(retry_after_s)}
    return {"kind": hold.kind, "reason": hold.reason} | times


def _reload(progress: ReloadProgress | None) -> State | None:
    if not progress:
        return None
    return {
        "state": progress.state,
        "model": progress.order.model or None,
        "model_version": progress.order.model_version or None,
        "workers": {name: step.step for name, step in progress.workers},
        "error": progress.error or None,
    }


def _limits(admin: QueueAdmin, limits: Limits) -> dict[str, Any]:
    """The limits under the names of their settings."""
    tables = admin.tenant_tables(limits).items()
    return {
        "max_queue_size": limits.max_queue_size,
        "max_tenant_share": limits.max_tenant_share,
        "max_batch_size": limits.max_batch_size,
        "max_input_bytes": limits.max_input_bytes,
        "max_attempts": limits.max_attempts,
        "result_ttl_s": limits.result_ttl_ms / 1000,
        "dead_ttl_s": limits.dead_ttl_ms / 1000,
        "max_dead_bytes": limits.max_dead_bytes,
        "rate_limit": limits.rate_limit or None,
        "budget_period": limits.budget_period,
        **{name: {_text(tenant): n for tenant, n in table.items()} for name, table in tables},
    }


def _rounded(number: float | None) -> float | None:
    """JSON has no infinity, so that becomes null too."""
    return None if number is None or math.isinf(number) else round(number, 3)


def _text(tenant: bytes) -> str:
    return tenant.decode(errors="backslashreplace")


def _watch(settings: ClientSettings, named: list[str]) -> Iterator[Seen | str]:
    """The states with their rates, again and again; or the reason, while Redis is down."""
    url, queues, scanned_at = settings.redis_url, named, time.monotonic()
    with suppress(RedisNotReady):
        queues = named or find_queues(url)
    before: dict[str, tuple[float, int]] = {}
    while True:
        try:
            if not named and (not queues or time.monotonic() - scanned_at > _RESCAN_S):
                queues, scanned_at = find_queues(url), time.monotonic()
            seen = _states(settings, queues)
            for queue, state in seen.states.items():
                with closing(QueueAdmin(settings, queue, patient=False)) as admin:
                    ended, now = admin.ended_so_far(), time.monotonic()
                then, earlier = before.get(queue, (now - 1, ended))
                state["results_per_s"] = max(0, ended - earlier) / (now - then)
                before[queue] = now, ended
            yield seen
        except BrokerUnavailable as error:
            yield str(error)
        time.sleep(_REFRESH_S)
