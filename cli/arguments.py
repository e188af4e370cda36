"""Arguments that several commands take."""

from typing import Annotated

import typer

from ..config import ConfigError, check_name


def queue_name(name: str) -> str:
    try:
        return check_name(name, "a queue name")
    except ValueError as error:
        raise ConfigError(str(error)) from None


QueueName = Annotated[str, typer.Argument(metavar="QUEUE", callback=queue_name)]
RedisUrl = Annotated[
    str | None, typer.Option("--redis-url", help="Default: the redis_url setting.", metavar="URL")
]
