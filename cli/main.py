"""The jitney command. Any error of ours ends in one line and a non-zero status."""

import sys

import typer

from ..base.errors import JitneyError
from ..config import ConfigError
from . import dead, demo, exporter, gateway, map, scale, status, submit, worker

app = typer.Typer(
    help="A durable, fair, batching worker service for GPU inference on Redis Streams.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(worker.worker)
app.command()(demo.demo)
app.command(context_settings={"ignore_unknown_options": True})(submit.submit)
app.command("map")(map.map_file)
app.command()(status.status)
app.command()(scale.scale)
app.add_typer(dead.app, name="dead")
app.command()(gateway.gateway)
app.command()(exporter.exporter)


def main() -> None:
    try:
        app()
    except (JitneyError, ConfigError, TimeoutError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
