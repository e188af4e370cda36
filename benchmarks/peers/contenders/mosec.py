"""mosec with dynamic batching in one stage, and msgpack both ways. It keeps nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mosec
import msgspec
from mosec.mixin import MsgpackMixin

from ..clients.base import Client
from ..clients.http import http_client
from ..job import WINDOW, Job
from ..server import start_server


@contextmanager
def start(job: Job) -> Iterator[Client]:
    start_server(
        __name__,
        *("--address", "127.0.0.1", "--port", str(job.port), "--log-level", "warning"),
        # By default it refuses a request when 1,024 wait, and gives up on one after 3 s.
        *("--capacity", str(2 * WINDOW), "--timeout", "600000"),
    )
    request = "/inference", "application/msgpack", msgspec.msgpack.encode
    with http_client(job.port, *request, connections=job.connections) as client:
        yield client


class _Worker(MsgpackMixin, mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self._handler = Job.inherited().load()

    def forward(self, data: Any) -> Any:
        return self._handler(data) if self.max_batch_size > 1 else self._handler([data])[0]


def _serve(job: Job) -> None:
    server = mosec.Server()
    # 1 ms is its shortest wait: 0 stands for the default of 10.
    server.append_worker(_Worker, max_batch_size=job.batch, max_wait_time=1)
    server.run()


if __name__ == "__main__":
    _serve(Job.inherited())
