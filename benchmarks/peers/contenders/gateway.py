"""jitney behind its gateway's task route, with one task a request, and with the access log on."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...harness import gateway
from ..clients.base import Client
from ..clients.routes import task_route
from ..job import Job
from .jitney import QUEUE, serving


@contextmanager
def start(job: Job) -> Iterator[Client]:
    with (
        serving(job),
        gateway(job.redis_url) as server,
        task_route(QUEUE).client(server.port, job.connections) as client,
    ):
        yield client
