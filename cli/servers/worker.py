"""jitney worker."""

from typing import Annotated, Any

import typer

from ...base.logs import configure_logs
from ...base.tracing.start import start_tracing
from ...config import QueueSettings, Settings, load_worker
from ...worker.observer import Observer
from ...worker.service import run_worker
from ..flags import given, with_flags
from ..imports import needs_extra

app = typer.Typer()

Handlers = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[QUEUE=]HANDLER...",
        help="module:attribute, or a built-in such as embed. Default: the queues in jitney.toml.",
    ),
]


@app.command()
@with_flags(Settings, QueueSettings)
def worker(handlers: Handlers = None, **flags: Any) -> None:
    """Serve queues until stopped."""
    config = load_worker(handlers or [], given(flags))
    observers: list[Observer] = []
    if config.settings.metrics_port:
        from ...monitoring.worker import Monitor

        observers.append(Monitor(config))
    if config.settings.celery:
        with needs_extra("celery", "--celery"):
            from ...bridge import Bridge

        observers.append(Bridge(config))
    configure_logs(config.settings.log_level, config.settings.log_format)
    if tracing := start_tracing("jitney-worker"):
        from ...monitoring.spans import Spans

        observers.append(Spans(tracing))
    run_worker(config, observers)
