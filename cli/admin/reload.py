"""jitney reload. The workers carry it out; the command only orders it and watches."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

import typer

from ...base.errors import JitneyError
from ...broker.admin.figures import ReloadProgress
from ...broker.admin.queue_admin import QueueAdmin
from ...broker.outboxes.messages import neighbours
from ...client.core.session import Session
from ...client.drivers import block
from ...client.jobs.control import Jobs
from ...config import ConfigError, check_name
from ..arguments import QueueName, RedisUrl
from ..terminal import printable

app = typer.Typer()

_LOOK_EVERY_S = 0.05
_MAX_NAMED_JOBS = 20
_STEPS = {
    "loading": "is loading the new model",
    "loaded": "has loaded it",
    "switched": "has ended its old instances",
    "done": "serves the new model",
    "failed": "cannot load it",
    "gone": "has stopped, and takes no further part",
}


@app.command()
def reload(
    queue: QueueName,
    model: Annotated[
        str | None,
        typer.Option(metavar="M", help="The model to load. Default: each worker's present one."),
    ] = None,
    model_version: Annotated[
        str | None,
        typer.Option(metavar="V", help="Its version. Default: derived from a built-in's files."),
    ] = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Reload even if a new version would stop unfinished jobs."),
    ] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Replace the instances of every live worker with new code, weights or another model."""
    if model is not None and not (model.strip() and model.isprintable()):
        raise ConfigError(f"--model must be a model's name or folder, not {model!r}")
    try:
        version = "" if model_version is None else check_name(model_version, "--model-version")
    except ValueError as error:
        raise ConfigError(str(error)) from None
    with closing(QueueAdmin(redis_url, queue)) as admin:
        figures = admin.figures()
        if figures.workers and figures.limits.refuses_mixed_versions and not force:
            _refuse_if_jobs_run(queue, redis_url)
        reload_id = admin.reload(model or "", version)
        try:
            progress = _watch(admin, reload_id)
        except KeyboardInterrupt:
            typer.echo(f"The workers go on with the reload; see `jitney status {queue}`.", err=True)
            raise
    done = [step for _, step in progress.workers if step.step == "done"]
    versions = ", ".join(sorted({step.version for step in done if step.version}))
    count = f"{len(done)} worker{'s' * (len(done) != 1)}"
    typer.echo(
        printable(f"Reloaded {count}" + (f"; model version {versions}." if versions else "."))
    )
    typer.echo("A worker that restarts reads its own settings, so make any change there too.")


def _refuse_if_jobs_run(queue: str, redis_url: str | None) -> None:
    if not (jobs := list(_jobs_through(queue, redis_url))):
        return
    more = f", and {len(jobs) - _MAX_NAMED_JOBS:,} more" if len(jobs) > _MAX_NAMED_JOBS else ""
    raise JitneyError(
        printable(
            f"the queue {queue!r} refuses mixed versions, so a new one would stop these unfinished "
            f"jobs: {', '.join(jobs[:_MAX_NAMED_JOBS])}{more}. Wait for them, cancel them with "
            "`jitney job cancel`, or give --force"
        )
    )


def _jobs_through(queue: str, redis_url: str | None) -> Iterator[str]:
    """Describe the running jobs of the queue, and those of others that have it as a later stage."""
    reached = [queue]
    for name in reached:
        with closing(Session(name, redis_url)) as session:
            reached += sorted({*block(session.call(neighbours(session.keys)))} - {*reached})
            for job in block(Jobs(session).oldest_first()):
                status = job.status
                if status["state"] == "running" and queue in (name, *job.options.then):
                    where = "" if name == queue else f" of the queue {name!r}"
                    ended = status["ok"] + status["failed"]
                    yield f"{status['id']}{where} ({ended:,} of {status['total']:,} rows)"


def _watch(admin: QueueAdmin, reload_id: str) -> ReloadProgress:
    """Print each worker's steps until all are done. Raises JitneyError if the reload fails."""
    told: set[tuple[str, str]] = set()
    while True:
        progress = admin.reload_progress()
        if progress is None or progress.order.id != reload_id:
            why = (
                "a newer reload has replaced this one" if progress else "Redis has lost the reload"
            )
            raise JitneyError(f"{why}; see `jitney status`")
        for worker, step in progress.workers:
            if step.step in _STEPS and (worker, step.step) not in told:
                told.add((worker, step.step))
                typer.echo(printable(f"{worker} {_STEPS[step.step]}"), err=True)
        if progress.state == "failed":
            raise JitneyError(printable(f"{progress.error}; the old model goes on serving"))
        if progress.state == "abandoned":
            raise JitneyError("every worker stopped in mid-reload; run it again once they are back")
        if progress.state == "done":
            return progress
        time.sleep(_LOOK_EVERY_S)
