"""jitney queue: the controls that hold for a queue's whole fleet."""

import os

import typer

from ..base.errors import JitneyError
from ..client.jobs.control import Jobs
from .arguments import QueueName, RedisUrl
from .inspected import Inspected, Tenant, inspected, tenant_of
from .terminal import Yes, confirm, warn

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
    """Cancel every task that has not started, and every job. Their callers hear of it."""
    whose = "" if tenant is None else f" of the tenant {tenant!r}"
    with inspected(queue, redis_url) as known:
        confirm(yes, f"cancel all unstarted tasks{whose} in the queue {queue!r}")
        count = _purge(known, tenant)
        if tenant is not None and not count:
            raise JitneyError(
                f"the queue {queue!r} has no unstarted task{whose}; `jitney status` lists who has"
            )
        typer.echo(f"Cancelled {count} task{'s' * (count != 1)}{whose}.")
        if known.figures.limits.celery and count and not known.figures.workers:
            warn("Celery's callers hear of it once a worker with --celery serves the queue")


@app.command()
def delete(queue: QueueName, yes: Yes = False, redis_url: RedisUrl = None) -> None:
    """Delete a queue that no worker serves, with its tasks, results and dead letters."""
    with inspected(queue, redis_url) as known:
        _refuse_if_served(known, queue)
        confirm(yes, f"delete the queue {queue!r} with its tasks, results and dead letters")
        _refuse_if_served(known, queue)  # One may have started while the question was open.
        count = _purge(known, None)
        known.tasks.delete_queue()
        typer.echo(f"Deleted the queue {queue!r}, and cancelled {count} task{'s' * (count != 1)}.")


def _purge(known: Inspected, tenant: str | None) -> int:
    """Celery's lists go first, since workers move their messages in as room is made."""
    messages = known.celery_messages()
    count = messages.cancel(lambda one: tenant in (None, tenant_of(one))) if messages else 0
    count += Jobs(known.session()).cancel_all(tenant)
    count += known.tasks.purge(None if tenant is None else os.fsencode(tenant))
    known.session().stages.deliver_if_unserved()
    return count


def _refuse_if_served(known: Inspected, queue: str) -> None:
    if names := [worker.name for worker in known.admin.figures().workers.values()]:
        raise JitneyError(f"the queue {queue!r} is served by {_listed(names)}; stop them first")


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
