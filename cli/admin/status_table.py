"""What jitney status shows a person: a row for each queue, and then its details."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..terminal import printable

State = dict[str, Any]
"""One queue, as --json prints it."""

COUNTS = ("waiting", "running", "deferred", "delayed", "held", "dead")
SHARES = {"device_share": "the device", "failure_share": "the failures"}
_MAX_TABLE_ENTRIES = 10


def render(states: Mapping[str, State], missing: list[str], errors: list[str]) -> RenderableType:
    """Every cell is a Text, so that no name is taken for markup."""
    if not (states or errors):
        return Text("No queues yet.")
    shown = {name: state for name, state in states.items() if name not in missing}
    parts: list[RenderableType] = [_summary(shown)] if shown else []
    for name, state in shown.items():
        parts += Text(f"\n{printable(name)}", style="bold"), _details(name, state)
    return Group(*parts)


def warnings(missing: list[str], errors: list[str]) -> list[str]:
    lines = [f"no queue named {name!r} exists; `jitney status` lists them" for name in missing]
    lines = [f"warning: {line}" for line in lines] + [f"error: {error}" for error in errors]
    return list(map(printable, lines))


def _summary(states: Mapping[str, State]) -> Table:
    rates = ["results/s"] if all("results_per_s" in state for state in states.values()) else []
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    table.add_column("queue", overflow="fold")
    for heading in (*COUNTS, "oldest", *rates):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("state", no_wrap=True)
    for name, state in states.items():
        cells = [*(f"{state[count]:,}" for count in COUNTS), _duration(state["oldest_wait_s"])]
        cells += [_number(state["results_per_s"]) for _ in rates]
        table.add_row(*map(Text, (printable(name), *cells, _condition(state))))
    return table


def _condition(state: State) -> str:
    if state["paused"]:
        return "paused"
    if not state["workers"]:
        return "no worker"
    if all(worker["paused"] for worker in state["workers"]):
        return "workers paused"
    if state["instances"] and all(worker["hold"] for worker in state["workers"]):
        return "held"
    if state["instances"]:
        is_paced = any(worker["requests_per_s"] for worker in state["workers"])
        return "rate limited" if is_paced else "serving"
    if any(worker["error"] for worker in state["workers"]):
        return "cannot serve"
    return "unloaded" if state["unloaded"] else "loading" if state["loading"] else "no instance"


def _details(name: str, state: State) -> Table:
    loading = [f"{state['loading']} loading"] if state["loading"] else []
    unloaded = sum(worker["unloaded"] for worker in state["workers"])
    loading += [f"{unloaded} unloaded"] if unloaded else []
    delayed = ["(delayed tasks included)"] if state["delayed"] else []
    sections = {
        "pace": [_pace(state)],
        "cache": list(_cache(state["cache"])),
        "failures": list(_failures(name, state)),
        "tenants": [*_tenants(state["tenants"]), *delayed],
        "latency": [_latency(*worker) for worker in state["latency"].items()],
        "workers": list(map(_worker, state["workers"])),
        "instances": [*map(_instance, state["instances"]), *loading],
        "errors": [f"{one['name']}: {one['error']}" for one in state["workers"] if one["error"]],
        "server": [line for worker in state["workers"] for line in _server(worker)],
        "reload": list(_reload(state["reload"])),
        "limits": list(_limits(state["limits"])),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, min_width=len("  instances"))
    table.add_column(overflow="fold")
    for heading, lines in sections.items():
        if lines:
            table.add_row(Text(f"  {heading}"), Text("\n".join(map(printable, lines))))
    return table


def _pace(state: State) -> str:
    arrivals, done, drain_s = state["arrivals_per_s"], state["done_per_s"], state["drain_s"]
    pace = f"{_number(arrivals)}/s arrive, {_number(done)}/s done"
    if drain_s is not None:
        return f"{pace}, drains in {_duration(drain_s)}" if state["waiting"] else pace
    is_known = state["paused"] or done == 0 or None not in (arrivals, done)
    return f"{pace}, not draining" if is_known else pace


def _cache(cache: State | None) -> Iterator[str]:
    if cache:
        used, most = (_number(cache[name] / 2**20) for name in ("bytes", "max_bytes"))
        yield (
            f"{cache['hits']:,} hits, {cache['sharing']:,} waiting for an equal task, "
            f"{used} of {most} MiB, kept for {_duration(cache['ttl_s'])}"
        )


def _failures(name: str, state: State) -> Iterator[str]:
    if state["failed_per_s"]:
        yield f"{_number(state['failed_per_s'])}/s fail"
    if state["dead"]:
        yield f"`jitney dead summary {name}` says whose and why"
    if state["dead_dropped"]:
        yield f"{state['dead_dropped']:,} dead letters have been dropped for lack of room"


def _tenants(tenants: Mapping[str, State]) -> Iterator[str]:
    counts = {name: f"{tenant['waiting']:,}" for name, tenant in tenants.items()}
    width = max(map(len, counts.values()), default=0)
    for name, tenant in tenants.items():
        notes = [
            f"{tenant[share]:.0%} of {what}" for share, what in SHARES.items() if tenant[share]
        ]
        notes += ["batched apart"] if tenant["batched_apart"] else []
        yield ", ".join([f"{counts[name]:>{width}} {name or '(no tenant)'}", *notes])


def _latency(worker: str, report: State) -> str:
    line = f"{worker}: the target is {report['target_ms']:,g} ms"
    if report["p95_ms"]:
        line += f", and 95% of {report['priority']} tasks take up to {report['p95_ms']:,.0f} ms"
    if report["batch_size"]:
        line += f"; lower priorities run in batches of {report['batch_size']:,}"
    return f"{line}; it cannot be met, since {report['obstacle']}" if report["obstacle"] else line


def _worker(worker: State) -> str:
    return f"{worker['name']} {worker['version']}" + (", paused" if worker["paused"] else "")


def _server(worker: State) -> Iterator[str]:
    """What keeps the worker from sending tasks to another server, unless its error tells that."""
    if (hold := worker["hold"]) and hold["reason"] != worker["error"]:
        asked = hold["retry_after_s"]
        line = f"{worker['name']}: held for {_duration(hold['for_s'])}, since {hold['reason']}"
        yield f"{line}; it asks to wait {_duration(asked)} more" if asked else line
    elif pace := worker["requests_per_s"]:
        yield f"{worker['name']}: slowed to {_number(pace)} requests/s, since it answers 429"


def _instance(instance: State) -> str:
    consumers, running_for_s = instance["consumers"], instance["running_for_s"]
    line = f"{instance['id']} {instance['device']} {consumers} consumer{'s' * (consumers != 1)}"
    line += f", model version {instance['model_version']}" if instance["model_version"] else ""
    return f"{line}, in its batch for {_duration(running_for_s)}" if running_for_s else line


def _reload(reload: State | None) -> Iterator[str]:
    """One that every worker has completed needs no word."""
    if reload and set(reload["workers"].values()) != {"done"}:
        target = " ".join(filter(None, (reload["model"], reload["model_version"])))
        yield reload["state"] + (f", to {target}" if target else "")
        yield ", ".join(f"{name} {step}" for name, step in reload["workers"].items())
        if reload["error"]:
            yield reload["error"]
        if "gone" in reload["workers"].values():
            yield "a restarted worker reads its own settings; `jitney reload` again includes it"


def _limits(limits: State) -> Iterator[str]:
    yield " ".join(
        f"{name}={value:,.12g}" for name, value in limits.items() if isinstance(value, int | float)
    )
    for name, table in limits.items():
        if isinstance(table, dict) and table:
            entries = [f"{tenant}={value:,.12g}" for tenant, value in table.items()]
            if (more := len(entries) - _MAX_TABLE_ENTRIES) > 0:
                entries[_MAX_TABLE_ENTRIES:] = [f"and {more:,} more in --json"]
            yield f"{name}: {' '.join(entries)}"


def _number(number: float | None) -> str:
    return "?" if number is None else f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
