"""jitney exporter."""

import signal
import threading
from typing import Annotated

import structlog
import typer

from ...base.logs import start_logs
from ...config import Settings, load
from ...monitoring.exporter import Exporter
from ...monitoring.server import serving
from ..arguments import RedisUrl, queue_name

app = typer.Typer()

_DEFAULT_PORT = 9464


@app.command()
def exporter(
    queues: Annotated[
        list[str] | None,
        typer.Argument(metavar="[QUEUE]...", help="Queues to export even before they exist."),
    ] = None,
    metrics_host: Annotated[
        str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(help=f"The port to listen on. Default: {_DEFAULT_PORT}.")
    ] = None,
    redis_url: RedisUrl = None,
) -> None:
    """Serve every queue's figures to Prometheus, with or without workers."""
    settings = load(
        Settings, redis_url=redis_url, metrics_host=metrics_host, metrics_port=metrics_port
    )
    start_logs(settings.log_level, settings.log_format)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    host, port = settings.metrics_host, settings.metrics_port or _DEFAULT_PORT
    with serving(Exporter(settings, list(map(queue_name, queues or []))), host, port):
        structlog.get_logger().info("exporting", host=host, port=port)
        stop.wait()
