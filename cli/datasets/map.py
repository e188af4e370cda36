"""jitney map. The input is checked first, and the output is touched only once work can begin."""

import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console

from ...base.errors import JitneyError, ModelVersionChanged
from ...base.options import BulkOptions
from ...broker.admin.queue_admin import QueueAdmin
from ...client import Queue
from ...client.blocking import map_in_runs
from ...client.core.diagnosis import log
from ...config import ConfigError, QueueSettings, load_worker
from ...files.outputs import Output, check_output, open_output
from ...files.retry import Retried, check_retry, open_for_retry
from ...files.rows import Row, describe_failure
from ..arguments import Priority, QueueName, RedisUrl, Tenant, Then
from ..flags import adding, as_arguments, flags_of, given
from ..private import private_worker, spare_metrics_port
from ..terminal import interruptible
from .input_options import INPUT_FLAGS, Files, input_of
from .output_options import ROWS_FAILED, OutputPath, Overwrite, Resume, explaining_write_errors
from .progress import ProgressBar, can_show_bar, stderr_console

app = typer.Typer()

_SAVE_EVERY_S = 1.0
_USUAL_SETTINGS = ("model", "options", "instances", "max_batch_size")
_SHAPING_SETTINGS = ("preprocess", "postprocess", "dtype")
"""Besides the handler, the model and the options, these decide what the outputs are."""


@app.command("map")
@adding(INPUT_FLAGS | flags_of(QueueSettings, shown=_USUAL_SETTINGS))
def map_file(
    queue: QueueName,
    files: Files = None,
    output: OutputPath = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run only the rows that --output has errors for.")
    ] = False,
    window: Annotated[
        int, typer.Option(min=1, help="The most rows in flight; fewer if they are large.")
    ] = 1024,
    priority: Priority = None,
    tenant: Tenant = None,
    then: Then = None,
    redis_url: RedisUrl = None,
    handler: Annotated[
        str | None, typer.Option(help="Start a private Redis, and a worker with this handler.")
    ] = None,
    **settings: Any,
) -> None:
    """Run each row of a table or a text, or each file of a folder, in order.

    With --handler, it also takes every setting of a queue, as `jitney worker` does.
    """
    source = input_of(files, settings, bool(then))
    flags = as_arguments(settings)
    if flags and not handler:
        raise ConfigError(f"{flags[0].partition('=')[0]} is for a worker; give --handler too")
    if handler and then:
        raise ConfigError("--handler serves one queue on a Redis of its own, so it takes no --then")
    if handler and redis_url:
        raise ConfigError("--handler starts a Redis of its own, so it takes no --redis-url")

    if retry_failed:
        check_retry(output, resume, overwrite)

    console = stderr_console()
    going_on = "--retry-failed" if retry_failed else "--resume"
    origin = _origin(queue, handler, given(settings))
    origin = ", then ".join([origin, *(then or ())])
    shown = can_show_bar(console, output)
    with (
        interruptible(f"{going_on} goes on from here" if output else None),
        explaining_write_errors(output),
        source.rows() as rows,
    ):
        check_output(output, source.locations, resume, overwrite or retry_failed, bool(source.keep))
        with (
            _own_queue(queue, handler, flags, console)
            if handler
            else _shared_queue(queue, redis_url, console) as client,
            open_for_retry(output, rows, source.schema)
            if retry_failed and output
            else open_output(output, origin, rows if resume else None, source.schema) as written,
            ProgressBar(console, source, written, shown) as bar,
        ):
            options = BulkOptions(priority=priority, tenant=tenant, then=then)
            try:
                to_run = written.failed_rows if isinstance(written, Retried) else rows
                _run_rows(client, to_run, written, bar, window, options)
            except ModelVersionChanged as error:
                raise JitneyError(f"{error}. {_advice(written, output)}") from None
            rate = bar.rate
    if retry_failed:
        ran = "1 row" if written.rows == 1 else f"{written.rows:,} rows"
        console.print(f"{ran} ran again, and {written.failed:,} failed.")
    elif not written.rows:
        console.print("The input has no rows.")
    elif shown or written.failed:
        console.print(f"{written.rows:,} rows, {written.failed:,} failed, {rate:,.1f} a second.")
    if written.failed:
        raise typer.Exit(ROWS_FAILED)


def _run_rows(
    queue: Queue,
    rows: Iterator[Row],
    output: Output,
    bar: ProgressBar,
    window: int,
    options: BulkOptions,
) -> None:
    """Send each row as a task, and write the outcomes in order. Only `window` rows are kept."""
    in_flight: deque[Row] = deque()

    def inputs() -> Iterator[object]:
        # The client cannot encode a BadRow, so it sends nothing, but keeps its place in the window.
        for row in rows:
            in_flight.append(row)
            yield row.value

    finished, save_at = False, time.monotonic() + _SAVE_EVERY_S
    try:
        with closing(map_in_runs(queue, inputs(), window, options)) as runs:
            for outcomes, fields in runs:
                done = [in_flight.popleft() for _ in outcomes]
                for row, reason in output.add_all(done, outcomes, fields):
                    bar.console.print(describe_failure(row, reason))
                now = time.monotonic()
                bar.show(now)
                if now > save_at:
                    output.save()
                    save_at = time.monotonic() + _SAVE_EVERY_S
        finished = True
    finally:
        output.save(finished)


def _advice(written: Output, path: str | None) -> str:
    """What to do after the model's version has changed."""
    if isinstance(written, Retried):
        return "Serve the old version and retry again, or give --overwrite to run every row"
    stopped = f"The output stops after {written.rows:,} rows"
    if not path:
        return f"{stopped}; run them all again"
    return f"{stopped}; give --overwrite to start afresh, or serve the old version and --resume"


def _origin(queue: str, handler: str | None, flags: dict[str, object]) -> str:
    """Say what computes the outputs, as far as is known here. Resume files store these words."""
    if not handler:
        return f"the queue {queue}"
    served = load_worker([f"{queue}={handler}"], flags).queues[queue]
    origin = f"the queue {queue} with {served.handler} {served.model or ''}".rstrip()
    options = zlib.crc32(repr(sorted(served.options.items())).encode())  # They may hold secrets.
    origin += f", options {options:08x}" if served.options else ""
    # Only flags count, since the resume files of version 0.2 say nothing of these settings.
    return origin + "".join(
        f", {name} {flags[name]}" for name in _SHAPING_SETTINGS if name in flags
    )


@contextmanager
def _shared_queue(name: str, url: str | None, console: Console) -> Iterator[Queue]:
    with closing(QueueAdmin(url, name)) as admin:
        if not admin.figures().workers:
            console.print(f"No worker serves {name!r}, so this waits; --handler would start one.")
            # The client would say so too, but not while a pipe keeps it waiting for rows.
            log.addFilter(lambda record: f"serves the queue {name!r}" not in record.getMessage())
    with Queue(name, url) as queue:
        yield queue


@contextmanager
def _own_queue(name: str, handler: str, flags: list[str], console: Console) -> Iterator[Queue]:
    with private_worker([*flags, *spare_metrics_port(), "--", f"{name}={handler}"]) as worker:
        if console.is_terminal:
            console.print(f"Loading {handler}.")
        with worker.connect(name) as queue:
            yield queue
