"""dramatiq with a message for each input: it has no batches. It always acknowledges late."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dramatiq
import msgspec
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries
from dramatiq.results import Results, ResultTimeout
from dramatiq.results.backends import RedisBackend

from ..clients.base import BlockingClient, Client
from ..job import WINDOW, Job
from ..server import start_server


class _Msgpack(dramatiq.Encoder):
    def encode(self, data: Any) -> bytes:
        return msgspec.msgpack.encode(data)

    def decode(self, data: bytes) -> Any:
        return msgspec.msgpack.decode(data)


def _connect(job: Job) -> tuple[RedisBroker, RedisBackend]:
    dramatiq.set_encoder(_Msgpack())
    backend = RedisBackend(url=job.redis_url)
    # Only the middleware that the job needs. Without Prometheus, it listens on no port.
    return RedisBroker(url=job.redis_url, middleware=[Retries(), Results(backend=backend)]), backend


@contextmanager
def start(job: Job) -> Iterator[Client]:
    start_server(__name__, dramatiq_queue_prefetch=str(WINDOW))
    broker, backend = _connect(job)

    def send(value: Any) -> dramatiq.Message:
        return broker.enqueue(dramatiq.Message("default", "serve", (value,), {}, {}))

    def wait(message: dramatiq.Message) -> Any:
        while True:
            # One long wait would outlast redis-py's socket timeout while the model loads.
            with suppress(ResultTimeout):
                return backend.get_result(message, block=True, timeout=1000)

    yield BlockingClient(send, wait)


def _serve(job: Job) -> None:
    (broker, _), handler = _connect(job), job.load()

    @dramatiq.actor(broker=broker, store_results=True)
    def serve(value: Any) -> Any:
        return handler([value])[0]

    # It polls an empty queue, and by default backs off to a second. 2 is the least that sleeps.
    poll_ms = 2 if job.for_latency else 50
    dramatiq.Worker(broker, worker_threads=1, worker_timeout=poll_ms).start()
    signal.pause()


if __name__ == "__main__":
    _serve(Job.inherited())
