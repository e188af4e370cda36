"""The jitney command. Any error of ours ends in one line and a non-zero status."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

from ..base.errors import JitneyError
from .imports import long_lived_imports, without_opentelemetry

if TYPE_CHECKING:
    from typer import Typer

_MODULES = (
    *("servers.worker", "try", "demo", "submit", "datasets.map", "admin.status", "admin.task"),
    *("admin.queue", "admin.scale", "admin.reload", "datasets.job", "admin.dead", "admin.usage"),
    *("admin.key", "servers.gateway", "servers.exporter", "admin.migrate"),
)
"""In the order of the help. Each module is named for its command, and has a Typer named `app`."""
_COMMANDS = {module.rpartition(".")[2]: module for module in _MODULES}


def main() -> None:
    with long_lived_imports(), without_opentelemetry():
        from ..config import ConfigError

        app = _app(sys.argv[1] if sys.argv[1:] else "")
    try:
        app()
    except (JitneyError, TimeoutError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


def _app(command: str) -> "Typer":
    """The app with only that command. An unknown name loads all, for the help and suggestions."""
    from typer import Option, Typer

    app = Typer(
        help="A durable, fair, batching worker service for GPU inference on Redis Streams.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    about = Option("--version", callback=_print_version, is_eager=True, help="Show the version.")

    @app.callback()
    def options(version: Annotated[bool, about] = False) -> None:
        pass

    for name in [command] if command in _COMMANDS else _COMMANDS:
        app.add_typer(import_module(f".{_COMMANDS[name]}", __package__).app)
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from ..base.version import VERSION

        print(f"jitney {VERSION}")
        sys.exit()
