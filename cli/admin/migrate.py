"""jitney migrate."""

from contextlib import closing
from typing import Annotated

import typer

from ...base.errors import JitneyError
from ...broker import migrations
from ...broker.admin.discovery import QueueFinder, find_queues
from ...config import load_client
from ..arguments import RedisUrl, queue_name
from ..terminal import interruptible, warn

app = typer.Typer()


@app.command()
def migrate(
    queues: Annotated[
        list[str] | None, typer.Argument(metavar="[QUEUE ...]", help="Default: all queues.")
    ] = None,
    redis_url: RedisUrl = None,
) -> None:
    """Bring queues that an older jitney has written to up to date. Back up Redis first."""
    settings, named = load_client(redis_url), [*map(queue_name, queues or ())]
    url, count = settings.redis_url, 0
    with closing(QueueFinder(url, settings.redis_retry_s)) as finder:
        if unknown := [queue for queue in named if not finder.exists(queue)]:
            raise JitneyError(f"no queue named {unknown[0]!r} exists; `jitney status` lists them")
    with interruptible("nothing is lost, and `jitney migrate` goes on from here"):
        for progress in migrations.migrate(settings, named or find_queues(url)):
            if progress.state == "waiting":
                warn(progress.reason)
            elif progress.state == "migrated":
                count += 1
                typer.echo(f"Migrated the queue {progress.queue!r}.")
    if not count:
        typer.echo("No queue needed a migration.")
