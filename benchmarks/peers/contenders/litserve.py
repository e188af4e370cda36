"""LitServe with dynamic batching. It takes JSON, and answers in msgpack. It keeps nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import litserve
import msgspec
from fastapi import Response

from ..clients.base import Client
from ..clients.http import http_client
from ..job import Job
from ..server import start_server


@contextmanager
def start(job: Job) -> Iterator[Client]:
    start_server(__name__)
    request = "/predict", "application/json", msgspec.json.encode
    with http_client(job.port, *request, connections=job.connections) as client:
        yield client


class _Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._handler = Job.inherited().load()

    def predict(self, inputs: Any) -> Any:
        return self._handler(inputs) if self.max_batch_size > 1 else self._handler([inputs])[0]

    def encode_response(self, output: Any) -> Response:
        return Response(msgspec.msgpack.encode(output))


def _serve(job: Job) -> None:
    # The timeout also bounds the time to fetch tasks that already wait, and at 0 the worker spins.
    timeout_s = 0.01 if job.for_latency else 0.05
    api = _Api(max_batch_size=job.batch, batch_timeout=timeout_s if job.batch > 1 else 0)
    # The handler picks its own device, so LitServe is only told to start one worker.
    server = litserve.LitServer(api, accelerator="cpu", devices=1, timeout=False, fast_queue=True)
    server.run(
        host="127.0.0.1",
        port=job.port,
        log_level="warning",
        generate_client_file=False,
        access_log=False,
        timeout_keep_alive=3600,
    )


if __name__ == "__main__":
    _serve(Job.inherited())
