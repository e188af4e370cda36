"""jitney map. The input is checked first, and the output is touched only once work can begin."""

import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from ..base.errors import JitneyError, ModelVersionChanged
from ..base.options import BulkOptions
from ..broker.admin import QueueAdmin
from ..client import Queue
from ..client.blocking import map_with_fields
from ..client.diagnosis import log
from ..config import ConfigError, load_worker
from ..files.inputs import InputFile
from ..files.outputs import Output, check_output, open_output
from ..files.rows import BadRow, Row, describe_failure
from .arguments import QueueName, RedisUrl, Then
from .input_options import (
    Column,
    Encoding,
    File,
    FileFormat,
    HeaderLine,
    Keep,
    QuotingOption,
    refuse_terminal,
)
from .output_options import ROWS_FAILED, OutputPath, Overwrite, Resume, explaining_write_errors
from .private import private_worker, spare_metrics_port
from .progress import ProgressBar, can_show_bar, stderr_console
from .terminal import interruptible

app = typer.Typer()

_SAVE_EVERY_S = 1.0


@app.command("map")
def map_file(
    queue: QueueName,
    file: File = "-",
    output: OutputPath = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    format: FileFormat = None,
    column: Column = None,
    keep: Keep = None,
    header_line: HeaderLine = None,
    quoting: QuotingOption = None,
    encoding: Encoding = None,
    window: Annotated[
        int, typer.Option(min=1, help="The most rows in flight; fewer if they are large.")
    ] = 1024,
    priority: Literal["high", "normal", "low"] | None = None,
    tenant: str | None = None,
    then: Then = None,
    redis_url: RedisUrl = None,
    handler: Annotated[
        str | None, typer.Option(help="Serve the queue with this, on a private Redis.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="For --handler.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For --handler.")
    ] = None,
    instances: Annotated[str | None, typer.Option(help="For --handler.")] = None,
    max_batch_size: Annotated[int | None, typer.Option(help="For --handler.")] = None,
) -> None:
    """Run each row of a text, JSON, CSV or Parquet file, or each file of a folder, in order."""
    passed = {"model": model, "instances": instances, "max-batch-size": max_batch_size}
    flags = [f"--{name}={value}" for name, value in passed.items() if value is not None]
    flags += [f"--option={pair}" for pair in option or []]
    if flags and not handler:
        raise ConfigError(f"{flags[0].partition('=')[0]} is for a worker; give --handler too")
    if handler and then:
        raise ConfigError("--handler serves one queue on a Redis of its own, so it takes no --then")
    if handler and redis_url:
        raise ConfigError("--handler starts a Redis of its own, so it takes no --redis-url")
    refuse_terminal(file)

    console = stderr_console()
    source = InputFile(file, format, column, encoding, header_line, keep, quoting)
    origin = _origin(queue, handler, {"model": model, "options": option})
    origin = ", then ".join([origin, *(then or ())])
    shown = can_show_bar(console, output)
    with (
        interruptible("--resume goes on from here" if output else None),
        explaining_write_errors(output),
        source.rows() as rows,
    ):
        check_output(output, file, resume, overwrite, bool(keep))
        with (
            _own_queue(queue, handler, flags, console)
            if handler
            else _shared_queue(queue, redis_url, console) as client,
            open_output(output, origin, rows if resume else None) as written,
            ProgressBar(console, source, written, shown) as bar,
        ):
            options = BulkOptions(priority=priority, tenant=tenant, then=then)
            try:
                _run_rows(client, rows, written, bar, window, options)
            except ModelVersionChanged as error:
                raise JitneyError(f"{error}. {_advice(written, output)}") from None
            rate = bar.rate
    if not written.rows:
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
        with closing(map_with_fields(queue, inputs(), window, options)) as outcomes:
            for outcome, fields in outcomes:
                row = in_flight.popleft()
                is_bad = isinstance(row.value, BadRow)
                reason = output.add(row, row.value if is_bad else outcome, fields)
                if reason is not None:
                    bar.console.print(describe_failure(row, reason))
                now = time.monotonic()
                bar.show(now)
                if now > save_at:
                    output.save()
                    save_at = time.monotonic() + _SAVE_EVERY_S
        finished = True
    finally:
        output.save(finished)


def _advice(written: Output, path: Path | None) -> str:
    """What to do after the model's version has changed."""
    stopped = f"The output stops after {written.rows:,} rows"
    if not path:
        return f"{stopped}; run them all again"
    return f"{stopped}; give --overwrite to start afresh, or serve the old version and --resume"


def _origin(queue: str, handler: str | None, flags: dict[str, object]) -> str:
    """Say what computes the outputs, as far as is known here. Resume files store these words."""
    if not handler:
        return f"the queue {queue}"
    given = {name: value for name, value in flags.items() if value}
    served = load_worker([f"{queue}={handler}"], given).queues[queue]
    origin = f"the queue {queue} with {served.handler} {served.model or ''}".rstrip()
    options = zlib.crc32(repr(sorted(served.options.items())).encode())  # They may hold secrets.
    return f"{origin}, options {options:08x}" if served.options else origin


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
