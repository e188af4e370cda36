"""jitney usage: what each tenant has used of each queue."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date, datetime
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from ...base.errors import JitneyError
from ...base.options import as_bytes
from ...base.values.json_lines import json_line
from ...broker.admin.discovery import find_queues
from ...broker.admin.usage import MAX_TENANTS, Day, Usage, UsageReader
from ...broker.redis.errors import OlderLayout
from ...config import ConfigError, load_client
from ..arguments import RedisUrl, queue_name
from ..inspected import Tenant
from ..terminal import printable, warn

app = typer.Typer()

Row = dict[str, Any]
"""One line, as --json prints it."""

_NAMES = ("day", "queue", "tenant")


def _date_option(about: str) -> Any:
    return typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=about)


@app.command()
def usage(
    queues: Annotated[
        list[str] | None, typer.Argument(metavar="[QUEUE]...", help="Default: all that Redis has.")
    ] = None,
    tenant: Tenant = None,
    since: Annotated[
        datetime | None, _date_option("The first day. Default: that of the last day's month.")
    ] = None,
    until: Annotated[datetime | None, _date_option("The last day. Default: today, in UTC.")] = None,
    daily: Annotated[bool, typer.Option("--daily", help="Show each day by itself.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Show the tasks, device time and tokens that each tenant has used this month."""
    if since and until and since > until:
        raise ConfigError(f"--since {since:%Y-%m-%d} is after --until {until:%Y-%m-%d}")
    settings, named = load_client(redis_url), dict.fromkeys(map(queue_name, queues or []))
    period = since.date() if since else None, until.date() if until else None

    def rows() -> Iterator[Row]:
        for queue in named or find_queues(settings.redis_url):
            with closing(UsageReader(settings, queue)) as reader:
                if named and not reader.exists():
                    raise JitneyError(
                        f"no queue named {queue!r} exists; `jitney status` lists them"
                    )
                days = reader.days(*period, None if tenant is None else as_bytes(tenant))
                try:
                    yield from _rows(queue, days if tenant is None else _own(queue, days), daily)
                except OlderLayout as error:
                    if named:
                        raise
                    warn(str(error))

    if as_json:
        for row in rows():
            typer.echo(json_line(row), nl=False)
    else:
        typer.echo("\n".join(_table([*rows()])))


def _own(queue: str, days: Iterable[tuple[date, Day]]) -> Iterator[tuple[date, Day]]:
    """The days on which one tenant has a record. It warns of those that may hide some usage."""
    for day, records in days:
        if None in records:
            warn(
                f"on {day}, the queue {queue!r} had over {MAX_TENANTS} tenants, "
                "and what this one has used is not known apart from the others"
            )
        else:
            yield day, records


def _rows(queue: str, days: Iterable[tuple[date, Day]], daily: bool) -> Iterator[Row]:
    sums: Day = {}
    for day, records in days:
        if daily:
            yield from ({"day": day.isoformat(), **row} for row in _by_tenant(queue, records))
        else:
            sums |= {name: one.plus(sums.get(name, Usage())) for name, one in records.items()}
    yield from _by_tenant(queue, sums)


def _by_tenant(queue: str, records: Day) -> Iterator[Row]:
    for name in sorted(records, key=lambda name: (name is None, name)):
        used = records[name]
        yield {
            "queue": queue,
            "tenant": None if name is None else name.decode(errors="backslashreplace"),
            "tasks": used.tasks,
            "failed": used.failed,
            "cached": used.cached,
            "device_s": used.device_us / 1e6,
            "prompt_tokens": used.prompt_tokens,
            "output_tokens": used.output_tokens,
        }


def _table(rows: list[Row]) -> Iterator[str]:
    """A rich table would cut figures to fit the terminal, and take minutes for 100,000 tenants."""
    if not rows:
        yield "Nothing was used in that period."
        return
    columns = [*rows[0]]
    lines = [columns, *([_cell(row[name]) for name in columns] for row in rows)]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(_padded, columns, line, widths))


def _cell(value: str | float | None) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"
    return "(others)" if value is None else printable(value) or "(none)"


def _padded(column: str, cell: str, width: int) -> str:
    spaces = " " * (width - cell_len(cell))
    return cell + spaces if column in _NAMES else spaces + cell
