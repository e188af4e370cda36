"""jitney behind its gateway's task route, with one task a request, and with the access log on."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..clients import Client
from ..job import Job
from ..routes import gateway, task_route
from .jitney import QUEUE, serving


@contextmanager
def start(job: Job) -> Iterator[Client]:
    with (
        serving(job),
        gateway(job.redis_url) as port,
        task_route(QUEUE).client(port, job.connections) as client,
    ):
        yield client
