"""Arguments that several commands take."""

from typing import Annotated, Literal

import typer

from ..config import ConfigError, check_name


def queue_name(name: str) -> str:
    try:
        return check_name(name, "a queue name")
    except ValueError as error:
        raise ConfigError(str(error)) from None


Then = Annotated[
    list[str] | None,
    typer.Option(metavar="QUEUE", help="Send each output on to this queue. It may be repeated."),
]
Notify = Annotated[
    str | None, typer.Option(metavar="QUEUE", help="Send this queue a notice when the job ends.")
]
Priority = Annotated[
    Literal["high", "normal", "low"] | None, typer.Option(help="A higher priority goes first.")
]
Tenant = Annotated[
    str | None, typer.Option(metavar="NAME", help="The tenant whom the rows are for.")
]
QueueName = Annotated[str, typer.Argument(metavar="QUEUE", callback=queue_name)]
RedisUrl = Annotated[
    str | None,
    typer.Option(
        "--redis-url", help="Where Redis is. Default: the redis_url setting.", metavar="URL"
    ),
]
