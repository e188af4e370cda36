"""jitney dead: the tasks that have failed, with their inputs."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...base.errors import QueueFull, TaskNotFound, TaskRejected
from ...base.values import codec
from ...base.values.json_lines import json_line, to_json
from ...broker.admin.dead_letters import DeadLetter, Head, Selection
from ...broker.admin.queue_admin import QueueAdmin
from ...config import ConfigError
from ..arguments import QueueName, RedisUrl
from ..terminal import Yes, confirm, printable, warn
from .status_table import warnings

app = typer.Typer(name="dead", help="Find failed tasks, and run them again.", no_args_is_help=True)

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Default: all.")]
Tenant = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only this tenant's; '' for those with none.")
]
ErrorType = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only those with this error type, or this code.")
]
Since = Annotated[
    str | None, typer.Option(metavar="AGE", help="Only those of the last 90s, 30m, 2h or 7d.")
]

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_TABLE_ROWS = 20


@dataclass(slots=True)
class _Group:
    """The dead letters that have one tenant, code and error type."""

    first_at: float
    last: Head
    count: int = 0


@app.command()
def summary(
    queue: QueueName,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    tenant: Tenant = None,
    error_type: ErrorType = None,
    since: Since = None,
    redis_url: RedisUrl = None,
) -> None:
    """Count dead letters by tenant, code and error type, the most first, each with an example."""
    with _selected(queue, None, tenant, error_type, since, redis_url) as (admin, heads):
        groups, dropped = _grouped(heads), admin.figures().dead_letters
    if as_json:
        for group in groups:
            typer.echo(json_line(_summed_up(group)), nl=False)
    else:
        _print_table(groups)
    if dropped.dropped:
        warn(
            f"this leaves out {dropped.dropped:,} that were dropped for lack of room, the last at "
            f"{_shown_time(dropped.dropped_at_ms / 1000)} UTC; see max_dead_bytes"
        )


@app.command("list")
def list_letters(
    queue: QueueName,
    ids: Ids = None,
    tenant: Tenant = None,
    error_type: ErrorType = None,
    since: Since = None,
    redis_url: RedisUrl = None,
) -> None:
    """Print dead letters as JSON Lines, oldest first, each with its input and traceback."""
    with _selected(queue, ids, tenant, error_type, since, redis_url) as (admin, heads):
        for letter in admin.dead.read(heads):
            typer.echo(json_line(_described(letter)), nl=False)


@app.command()
def retry(
    queue: QueueName,
    ids: Ids = None,
    tenant: Tenant = None,
    error_type: ErrorType = None,
    since: Since = None,
    redis_url: RedisUrl = None,
) -> None:
    """Submit dead letters again, with fresh attempts. Prints each old id and its new one."""
    refused, rows = False, Counter[tuple[str, str]]()
    with _selected(queue, ids, tenant, error_type, since, redis_url) as (admin, heads):
        for letter in admin.dead.read(heads):
            try:
                new_id = admin.dead.revive(letter)
            except QueueFull as error:
                raise QueueFull(f"{error}. The other dead letters stay", error.code) from None
            except TaskNotFound:
                continue
            except TaskRejected as error:
                refused = True
                typer.echo(f"error: the dead letter {letter.id!r} stays: {error}", err=True)
            else:
                typer.echo(json_line({"id": letter.id, "new_id": new_id}), nl=False)
                if letter.source.job:
                    rows[letter.source.first_queue or queue, letter.source.job] += 1
    for (its_queue, job), count in rows.items():
        warn(
            f"{count:,} of these were rows of the job {job}, which keeps their errors; "
            f"`jitney job retry {its_queue} {job}` runs them into their places"
        )
    raise typer.Exit(int(refused))


@app.command()
def purge(
    queue: QueueName,
    ids: Ids = None,
    tenant: Tenant = None,
    error_type: ErrorType = None,
    since: Since = None,
    yes: Yes = False,
    redis_url: RedisUrl = None,
) -> None:
    """Delete dead letters for good. It asks first, unless they are named by their ids."""
    with _selected(queue, ids, tenant, error_type, since, redis_url) as (admin, heads):
        serials = [head.serial for head in heads]
        if not ids:
            which = "all" if (tenant, error_type, since) == (None,) * 3 else f"{len(serials):,}"
            confirm(yes, f"delete {which} dead letters of the queue {queue!r}")
        typer.echo(f"Purged {admin.dead.delete(serials)}.")


@contextmanager
def _selected(
    queue: str,
    ids: list[str] | None,
    tenant: str | None,
    error_type: str | None,
    since: str | None,
    redis_url: str | None,
) -> Iterator[tuple[QueueAdmin, Iterable[Head]]]:
    age_s = None if since is None else _seconds(since)
    with closing(QueueAdmin(redis_url, queue)) as admin:
        figures = admin.figures()
        for line in warnings([] if figures.exists else [queue], []):
            typer.echo(line, err=True)
        start = 0 if age_s is None else max(0, figures.now - age_s)
        heads: Iterable[Head] = admin.dead.heads(
            Selection({*(ids or ())}, tenant, error_type, start)
        )
        if ids:
            heads = list(heads)
            if unknown := set(ids) - {head.id for head in heads}:
                among = "" if (tenant, error_type, since) == (None,) * 3 else " that matches"
                raise TaskNotFound(
                    f"the queue {queue!r} has no dead letter {min(unknown)!r}{among}"
                )
        yield admin, heads


def _seconds(age: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([smhd])", age)):
        raise ConfigError(f"--since must be an age such as 90s, 30m, 2h or 7d, not {age!r}")
    return float(found[1]) * _UNITS_S[found[2]]


def _grouped(heads: Iterable[Head]) -> list[_Group]:
    groups: dict[tuple[bytes, str, str], _Group] = {}
    for head in heads:
        group = groups.setdefault(
            (head.tenant, head.code, head.error_type), _Group(head.died_at, head)
        )
        group.last, group.count = head, group.count + 1
    return sorted(groups.values(), key=lambda group: -group.count)


def _summed_up(group: _Group) -> dict[str, object]:
    last = group.last
    return {
        "tenant": last.tenant.decode(errors="replace"),
        "code": last.code,
        "error_type": last.error_type,
        "count": group.count,
        "first_at": datetime.fromtimestamp(group.first_at, UTC),
        "last_at": datetime.fromtimestamp(last.died_at, UTC),
        "example_id": last.id,
        "error": last.error,
    }


def _print_table(groups: list[_Group]) -> None:
    """Each cell is a Text, so that no name is taken for markup."""
    table = Table(box=None, pad_edge=False)
    table.add_column("count", justify="right", no_wrap=True)
    table.add_column("tenant", overflow="fold", max_width=24)
    table.add_column("failure", overflow="fold")
    for group in groups[:_MAX_TABLE_ROWS]:
        last = group.last
        lines = (
            f"{last.error_type} ({last.code})" if last.error_type else last.code,
            f"from {_shown_time(group.first_at)} to {_shown_time(last.died_at)} UTC",
            f"example {last.id}",
            last.error,
        )
        tenant = printable(last.tenant.decode(errors="replace")) or "(no tenant)"
        table.add_row(f"{group.count:,}", Text(tenant), Text("\n".join(map(printable, lines))))
    Console().print(table if groups else "No dead letters.")
    if rest := groups[_MAX_TABLE_ROWS:]:
        letters = sum(group.count for group in rest)
        typer.echo(f"And {letters:,} more in {len(rest):,} groups; --json has them all.")


def _shown_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"


def _described(letter: DeadLetter) -> dict[str, object]:
    died = datetime.fromtimestamp(letter.head.died_at, UTC)
    shown: dict[str, object] = {"id": letter.id, "died_at": died, "tenant": letter.tenant}
    shown |= {
        key: letter.result.get(key, "") for key in ("code", "error_type", "error", "traceback")
    }
    shown["attempts"] = int(letter.result.get("attempts", 0))
    shown |= msgspec.to_builtins(letter.source)
    try:
        value = codec.decode(letter.input, letter.codec)
        shown["input"] = msgspec.Raw(to_json(value))
    except codec.CodecError:
        shown["input_base64"] = base64.b64encode(letter.input).decode()
    return shown
