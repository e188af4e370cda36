"""jitney scale."""

import time
from contextlib import closing
from typing import Annotated

import typer

from ...base.errors import JitneyError
from ...broker.admin.queue_admin import QueueAdmin
from ...config import ConfigError, parse_devices
from ..arguments import QueueName, RedisUrl

app = typer.Typer()


@app.command()
def scale(
    queue: QueueName,
    worker: Annotated[str, typer.Option(metavar="NAME", help="The worker's name.")],
    instances: Annotated[
        str,
        typer.Option(
            metavar="DEVICES", help="The devices that it is to have, as in cuda:0,cuda:1."
        ),
    ],
    wait: Annotated[bool, typer.Option(help="Wait until the worker has done it.")] = True,
    redis_url: RedisUrl = None,
) -> None:
    """Give a running worker these instances for a queue, while tasks flow."""
    try:
        devices = parse_devices(instances)
    except ValueError as error:
        raise ConfigError(f"--instances: {error}") from None
    with closing(QueueAdmin(redis_url, queue)) as admin:
        consumer = admin.find_worker(worker)
        order = admin.order(consumer, devices)
        while wait:
            published = admin.figures().workers.get(consumer)
            if published is None:
                raise JitneyError(f"the worker {worker} stopped before it had scaled")
            if published.order == order.id and published.order_error:
                raise JitneyError(f"{published.order_error}; the instances stay as they were")
            if published.order == order.id:
                for instance in published.instances:
                    typer.echo(f"{instance.id} {instance.device}")
                return
            if admin.pending_order(consumer) not in (order, None):
                raise JitneyError(f"a newer order for the worker {worker} has replaced this one")
            time.sleep(0.05)
