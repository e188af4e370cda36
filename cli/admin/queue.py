"""jitney queue: the controls that hold for a queue's whole fleet."""

import typer

from ...base.errors import JitneyError
from ..arguments import QueueName, RedisUrl
from ..inspected import Inspected, Tenant, inspected
from ..terminal import Yes, confirm, warn
from .purging import Deletion, Purge

app = typer.Typer(
    name="queue", help="Pause, resume, purge or delete a queue.", no_args_is_help=True
)


@app.command()
def pause(queue: QueueName, redis_url: RedisUrl = None) -> None:
    """Have all workers start no more tasks. Running ones finish, and submits go on."""
    with inspected(queue, redis_url) as known:
        known.admin.pause(True)
        typer.echo(f"Paused the queue {queue!r}.")


@app.command()
def resume(queue: QueueName, redis_url: RedisUrl = None) -> None:
    """End a pause."""
    with inspected(queue, redis_url) as known:
        known.admin.pause(False)
        was_paused = known.figures.paused
        typer.echo(f"Resumed the queue {queue!r}." if was_paused else f"{queue!r} was not paused.")
        if paused := [worker.name for worker in known.figures.workers.values() if worker.paused]:
            warn(f"Flower has paused {_listed(paused)}; add the consumer again there")


@app.command()
def purge(
    queue: QueueName, tenant: Tenant = None, yes: Yes = False, redis_url: RedisUrl = None
) -> None:
    """Cancel unstarted tasks, jobs and chains, and drop held notices. Callers hear of it."""
    whose = "" if tenant is None else f" of the tenant {tenant!r}"
    with inspected(queue, redis_url) as known:
        purging = Purge(known, tenant)
        if not yes:
            action = f"cancel all unstarted tasks{whose} in the queue {queue!r}"
            confirm(yes, action + purging.foresee().besides())
        purged = purging.run()
        if tenant is not None and not any(purged):
            raise JitneyError(
                f"the queue {queue!r} has no unstarted task{whose}; `jitney status` lists who has"
            )
        typer.echo(f"Cancelled {purged}{whose}.")
        if known.figures.limits.celery and purged.tasks and not known.figures.workers:
            warn("Celery's callers hear of it once a worker with --celery serves the queue")


@app.command()
def delete(queue: QueueName, yes: Yes = False, redis_url: RedisUrl = None) -> None:
    """Delete a queue that no worker serves, with its tasks, results, dead letters and usage."""
    with inspected(queue, redis_url) as known:
        _refuse_if_served(known, queue)
        deletion = Deletion(known)
        if not yes:
            action = f"delete the queue {queue!r} with its tasks, results, dead letters and usage"
            confirm(yes, action + deletion.foresee().besides())
            _refuse_if_served(known, queue)  # One may have started while the question was open.
        typer.echo(f"Deleted the queue {queue!r}, and cancelled {deletion.run()}.")


def _refuse_if_served(known: Inspected, queue: str) -> None:
    if names := [worker.name for worker in known.admin.figures().workers.values()]:
        raise JitneyError(f"the queue {queue!r} is served by {_listed(names)}; stop them first")


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
