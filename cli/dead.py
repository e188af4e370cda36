"""jitney dead: the tasks that used up their attempts."""

import base64
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import typer

from ..base import codec
from ..base.errors import QueueFull, TaskNotFound, TaskRejected
from ..base.json_lines import json_line, to_json
from ..broker.admin import QueueAdmin
from ..broker.dead_letters import DeadLetter
from .arguments import QueueName, RedisUrl
from .terminal import Yes, confirm

app = typer.Typer(name="dead", help="List, retry or purge dead letters.", no_args_is_help=True)

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Default: all.")]


@app.command("list")
def list_letters(queue: QueueName, ids: Ids = None, redis_url: RedisUrl = None) -> None:
    """Print dead letters as JSON Lines, oldest first, each with its input and traceback."""
    with _letters(queue, ids, redis_url) as (_, letters):
        for letter in letters:
            typer.echo(json_line(_described(letter)), nl=False)


@app.command()
def retry(queue: QueueName, ids: Ids = None, redis_url: RedisUrl = None) -> None:
    """Submit dead letters again, with fresh attempts. Prints each old id and its new one."""
    with _letters(queue, ids, redis_url) as (admin, letters):
        refused = False
        for letter in letters:
            try:
                typer.echo(json_line({"id": letter.id, "new_id": admin.revive(letter)}), nl=False)
            except QueueFull:
                raise
            except TaskRejected as error:
                refused = True
                typer.echo(f"error: the dead letter {letter.id!r} stays: {error}", err=True)
    raise typer.Exit(int(refused))


@app.command()
def purge(queue: QueueName, ids: Ids = None, yes: Yes = False, redis_url: RedisUrl = None) -> None:
    """Delete dead letters for good. It asks before it deletes them all."""
    with _letters(queue, ids, redis_url) as (admin, letters):
        if not ids:
            confirm(yes, f"delete all dead letters of the queue {queue!r}")
        typer.echo(f"Purged {sum(map(admin.purge, letters))}.")


@contextmanager
def _letters(
    queue: str, ids: list[str] | None, redis_url: str | None
) -> Iterator[tuple[QueueAdmin, Iterator[DeadLetter]]]:
    with closing(QueueAdmin(redis_url, queue)) as admin:
        if ids and (unknown := set(ids) - {letter.id for letter in admin.dead_letters()}):
            raise TaskNotFound(f"the queue {queue!r} has no dead letter {min(unknown)!r}")
        yield admin, (letter for letter in admin.dead_letters() if not ids or letter.id in ids)


def _described(letter: DeadLetter) -> dict[str, object]:
    died = datetime.fromtimestamp(int(letter.entry_id.partition(b"-")[0]) / 1000, UTC)
    shown: dict[str, object] = {"id": letter.id, "died_at": died, "tenant": letter.tenant}
    shown |= {
        key: letter.result.get(key, "") for key in ("code", "error_type", "error", "traceback")
    }
    shown["attempts"] = int(letter.result["attempts"])
    try:
        value = codec.decode(letter.input, letter.codec)
        shown["input"] = msgspec.Raw(to_json(value))
    except codec.CodecError:
        shown["input_base64"] = base64.b64encode(letter.input).decode()
    return shown
