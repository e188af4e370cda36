"""jitney job: hand a file over to Redis and the workers, and come back for its outputs."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console

from ...base.errors import JitneyError, TaskCancelled
from ...base.values import codec
from ...broker.jobs import JobStatus
from ...client.core.session import Session
from ...client.drivers import block
from ...client.jobs import retrying
from ...client.jobs.control import Jobs
from ...client.jobs.reading import JobResults
from ...client.jobs.upload import Upload
from ...files.inputs import Extent, InputFile
from ...files.outputs import Output, check_output, open_output
from ...files.prompts import Schema
from ...files.rows import BadFile, BadRow, Row, describe_failure
from ...files.writers.formats import is_npy
from ..arguments import Notify, Priority, QueueName, RedisUrl, Tenant, Then
from ..flags import adding
from ..inspected import inspected
from ..terminal import interruptible, warn
from .input_options import INPUT_FLAGS, Files, input_of
from .output_options import ROWS_FAILED, OutputPath, Overwrite, Resume, explaining_write_errors
from .progress import RowsBar, can_show_bar, stderr_console

app = typer.Typer(
    name="job", help="Run a file with no client left waiting for it.", no_args_is_help=True
)

JobId = Annotated[str, typer.Argument(metavar="JOB")]

_WATCH_EVERY_S = 0.5
_FROM_FILE, _FROM_FILE_WITH_CELLS = b"file", b"file, keep"
"""The metadata of a job whose rows each keep their line and their cells.

The schema of its answers, if they have one, follows on a second line.
"""


class _Fetched(NamedTuple):
    """One row's output or error."""

    row: Row
    outcome: object
    fields: dict[str, str]
    is_last_at_hand: bool
    """The next row may be long in coming."""


class _Skipped(Iterator[Row]):
    """The rows that a resumed output has already. It counts those that the job has errors for."""

    def __init__(self, fetched: Iterator[_Fetched]) -> None:
        self._fetched, self.failed = fetched, 0

    def __next__(self) -> Row:
        row, outcome, *_ = next(self._fetched)
        self.failed += isinstance(outcome, Exception)
        return row


@app.command()
@adding(INPUT_FLAGS)
def submit(
    queue: QueueName,
    files: Files = None,
    priority: Priority = "low",
    tenant: Tenant = None,
    then: Then = None,
    notify: Notify = None,
    redis_url: RedisUrl = None,
    **flags: Any,
) -> None:
    """Send every row of the input to Redis, and print the job's id."""
    console = stderr_console()
    source = input_of(files, flags, bool(then))
    with closing(Session(queue, redis_url)) as session, interruptible("no row will run"):
        options = {"priority": priority, "tenant": tenant, "then": then, "notify": notify}
        metadata = _FROM_FILE_WITH_CELLS if source.keep else _FROM_FILE
        if source.schema:
            metadata += b"\n" + codec.encode(source.schema.schema, "json")
        upload = Upload(session, options, metadata)
        try:
            _upload_rows(source, upload, console)
        except (BadFile, KeyboardInterrupt):
            block(upload.discard())
            raise
        typer.echo(block(upload.finish()))
        if not upload.rows:
            console.print("The input has no rows.")
        else:
            _warn_of_obstacles(session, then or ())


@app.command()
def status(
    queue: QueueName,
    job: JobId,
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until it ends.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Print a job's state and counts as JSON."""
    with closing(Session(queue, redis_url)) as session:
        jobs, console = Jobs(session), stderr_console()
        info = block(jobs.info(job))
        if watch and not info.ended_at:
            _warn_of_obstacles(session, info.options.then)
            ended, printed = _ended(info.status), None
            with (
                interruptible("the job goes on"),
                RowsBar(console, console.is_terminal, info.status["total"], ended, ended) as bar,
            ):
                while not info.ended_at:
                    ended = _ended(info.status)
                    bar.move_to(ended, ended, time.monotonic())
                    if not console.is_terminal and ended != printed:
                        typer.echo(json.dumps(info.status))
                    printed = ended
                    time.sleep(_WATCH_EVERY_S)
                    info = block(jobs.info(job, patient=True))
        typer.echo(json.dumps(info.status))


@app.command()
def fetch(
    queue: QueueName,
    job: JobId,
    output: OutputPath = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    wait: Annotated[
        bool, typer.Option(help="Wait for the rows that have not ended, or leave them out.")
    ] = True,
    redis_url: RedisUrl = None,
) -> None:
    """Write a job's outputs in order, as `jitney map` does. The job keeps them."""
    console = stderr_console()
    shown = can_show_bar(console, output)
    with closing(Session(queue, redis_url)) as session, interruptible("the job goes on"):
        jobs = Jobs(session)
        info = block(jobs.complete_info(job))
        kind, _, asked = info.metadata.partition(b"\n")
        is_from_file = kind in (_FROM_FILE, _FROM_FILE_WITH_CELLS)
        schema = Schema(codec.decode(asked, "json")) if is_from_file and asked else None
        check_output(output, None, resume, overwrite, kind == _FROM_FILE_WITH_CELLS)
        if not wait and output and is_npy(Path(output)):
            raise BadFile("a .npy file cannot tell which rows --no-wait has left out")
        if wait and not info.ended_at:
            _warn_of_obstacles(session, info.options.then)
        fetched = _fetched(JobResults(session, job, wait, with_kept=is_from_file))
        skipped = _Skipped(fetched)
        with (
            explaining_write_errors(output),
            open_output(output, f"the job {job}", skipped if resume else None, schema) as written,
            RowsBar(console, shown, info.status["total"], written.rows, written.rows) as bar,
        ):
            if info.retries and written.failed > skipped.failed:
                raise BadFile(
                    f"{output} has errors for rows that have been retried since; give --overwrite "
                    "to fetch the job again"
                )
            _write_rows(fetched, written, bar)
        _report(block(jobs.info(job)).status, written, console, shown)


@app.command()
def cancel(queue: QueueName, job: JobId, redis_url: RedisUrl = None) -> None:
    """Cancel the rows that have not ended. The others can still be fetched."""
    with closing(Session(queue, redis_url)) as session:
        final = block(Jobs(session).cancel(job)).status
    if final["state"] != "cancelled":
        raise JitneyError(f"the job {job!r} is done already")
    typer.echo(f"Cancelled the job, with {final['ok']:,} of {final['total']:,} rows ok.")


@app.command()
def retry(queue: QueueName, job: JobId, redis_url: RedisUrl = None) -> None:
    """Run the failed rows of a job that is done again, in their places."""
    with closing(Session(queue, redis_url)) as session:
        info = block(Jobs(session).info(job))
        failed = info.status["failed"]
        count = block(retrying.retry(session, job))
        typer.echo(f"Retrying {count:,} of {failed:,} failed rows.")
        if count < failed:
            warn("the job has no input for the others, as when a row could not be read")
        if count:
            _warn_of_obstacles(session, info.options.then)


@app.command()
def delete(queue: QueueName, job: JobId, redis_url: RedisUrl = None) -> None:
    """Cancel a job, and free its outputs."""
    with closing(Session(queue, redis_url)) as session:
        jobs = Jobs(session)
        block(jobs.info(job))
        block(jobs.delete(job))
    typer.echo("Deleted the job.")


@app.command("list")
def list_jobs(
    queue: QueueName,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this tenant's; '' for those with none.")
    ] = None,
    redis_url: RedisUrl = None,
) -> None:
    """Print each job's status, tenant and age as JSON Lines, oldest first."""
    with inspected(queue, redis_url) as known:
        for info in block(Jobs(known.session()).oldest_first(tenant)):
            age_s = round(max(0.0, known.figures.now - info.created_at), 3)
            typer.echo(json.dumps({**info.status, "tenant": info.tenant, "age_s": age_s}))


def _warn_of_obstacles(session: Session, then: Sequence[str]) -> None:
    """Say what keeps the job's queue, or a later stage of its chain, from being served."""
    for queue in dict.fromkeys([session.keys.queue, *then]):
        if obstacle := block(session.diagnosis.obstacle_of(queue)):
            warn(f"the job waits: {obstacle}")


def _upload_rows(source: InputFile, upload: Upload, console: Console) -> None:
    shown = console.is_terminal
    with source.rows() as rows:
        extent = source.extent() if shown else Extent(None)
        with RowsBar(console, shown, extent.total) as bar:
            for row in rows:
                if isinstance(row.value, BadRow):
                    console.print(describe_failure(row, str(row.value)))
                kept = [row.line, row.keep, row.file] if row.file else [row.line, row.keep]
                if upload.add(row.value, codec.encode(kept)):
                    block(upload.send())
                    bar.move_to(extent.done(row), upload.rows, time.monotonic())


def _fetched(reading: JobResults) -> Iterator[_Fetched]:
    """A job that came from no file has no lines, so its rows are numbered from 1."""
    for results in reading:
        for result in results:
            kept: Any = codec.decode(result.kept) if result.kept else [result.row + 1, None]
            line, keep, *file = kept
            row = Row(line, None, keep, file=file[0] if file else None)
            yield _Fetched(row, result.outcome(), result.fields, result is results[-1])


def _write_rows(fetched: Iterator[_Fetched], output: Output, bar: RowsBar) -> None:
    finished = False
    try:
        for row, outcome, fields, is_last_at_hand in fetched:
            reason = output.add(row, outcome, fields)
            if reason is not None and not isinstance(outcome, TaskCancelled):
                bar.console.print(describe_failure(row, reason))
            if is_last_at_hand:
                output.save()
                bar.move_to(output.rows, output.rows, time.monotonic())
        finished = True
    finally:
        output.save(finished)


def _report(status: JobStatus, written: Output, console: Console, shown: bool) -> None:
    if status["state"] == "cancelled":
        reason = status.get("error")
        console.print(f"The job was stopped: {reason}." if reason else "The job was cancelled.")
    left_out = status["total"] - written.rows
    if shown or written.failed or left_out:
        more = f"; {left_out:,} more had not ended" if left_out else ""
        console.print(f"{written.rows:,} rows, {written.failed:,} failed{more}.")
    if written.failed:
        raise typer.Exit(ROWS_FAILED)


def _ended(status: JobStatus) -> int:
    return status["ok"] + status["failed"]
