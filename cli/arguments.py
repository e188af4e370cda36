"""Arguments that several commands take."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ..base.errors import StartError
from ..config import ConfigError, check_name


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise StartError(
            f"{feature} needs {error.name}; install jitney with its [{extra}] extra"
        ) from None


def queue_name(name: str) -> str:
    try:
        return check_name(name, "a queue name")
    except ValueError as error:
        raise ConfigError(str(error)) from None


QueueName = Annotated[str, typer.Argument(metavar="QUEUE", callback=queue_name)]
RedisUrl = Annotated[
    str | None, typer.Option("--redis-url", help="Default: the redis_url setting.", metavar="URL")
]
