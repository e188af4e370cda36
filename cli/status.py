"""jitney status."""

import json
from contextlib import closing
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..broker.admin import QueueAdmin, find_queues
from ..config import load_client
from .arguments import RedisUrl, queue_name

_COUNTS = ("waiting", "running", "deferred", "delayed", "dead")


def status(
    queues: Annotated[
        list[str] | None, typer.Argument(metavar="[QUEUE]...", help="Default: all that Redis has.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Show each queue's tasks, instances and consumer counts."""
    url = load_client(redis_url).redis_url
    states = {name: _state(url, queue_name(name)) for name in queues or find_queues(url)}
    if as_json:
        typer.echo(json.dumps({"queues": states}))
    elif states:
        Console().print(_table(states))
    else:
        typer.echo("No queues yet.")


def _state(url: str, queue: str) -> dict[str, Any]:
    with closing(QueueAdmin(url, queue)) as admin:
        figures = admin.figures()
    rosters = figures.workers.values()
    return {name: getattr(figures, name) for name in (*_COUNTS, "oldest_wait_s")} | {
        "instances": [msgspec.to_builtins(one) for roster in rosters for one in roster.instances],
        "loading": sum(roster.loading for roster in rosters),
    }


def _table(states: dict[str, dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    table.add_column("queue", overflow="fold")
    for heading in (*_COUNTS, "oldest"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("instance, device, consumers", overflow="fold")
    for name, state in states.items():
        lines = [f"{i['id']} {i['device']} {i['consumers']}" for i in state["instances"]]
        lines += [f"{state['loading']} loading"] if state["loading"] else []
        counts = [f"{state[count]:,}" for count in _COUNTS]
        instances = Text("\n".join(lines) or "no worker")
        table.add_row(Text(name), *counts, f"{state['oldest_wait_s']:.1f} s", instances)
    return table
