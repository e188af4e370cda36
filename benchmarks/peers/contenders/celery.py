"""Celery with a task for each input, alone or with celery-batches. It acknowledges late."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from celery import Celery, exceptions
from celery_batches import Batches, SimpleRequest

from ..clients.base import BlockingClient, Client
from ..job import WINDOW, Job
from ..server import start_server


def _app(job: Job, backend: str | None) -> Celery:
    app = Celery(broker=job.redis_url, backend=backend)
    app.conf.update(
        task_serializer="msgpack",
        result_serializer="msgpack",
        accept_content=["msgpack"],
        task_acks_late=True,
        # Advised for short tasks, and celery-batches needs more than a batch.
        worker_prefetch_multiplier=2 * WINDOW,
        worker_disable_rate_limits=True,
        worker_enable_remote_control=False,
    )
    return app


@contextmanager
def start(job: Job) -> Iterator[Client]:
    start_server(__name__)
    # An app with a backend subscribes to each result as it sends, which is wasted on results that
    # are ready when asked for, and ties the reading to the sending thread.
    sender, reader = _app(job, None), _app(job, job.redis_url)

    def send(value: Any) -> str:
        return sender.send_task("serve", [value], producer=producer).id

    def wait(task_id: str) -> Any:
        result = reader.AsyncResult(task_id)
        while not result.ready():
            with suppress(exceptions.TimeoutError):
                result.get(timeout=1)
        return result.get()

    with sender.producer_or_acquire() as producer:
        yield BlockingClient(send, wait)


def _serve(job: Job) -> None:
    app, handler = _app(job, job.redis_url), job.load()

    def serve_one(value: Any) -> Any:
        return handler([value])[0]

    def serve_batch(requests: list[SimpleRequest]) -> None:
        outputs = handler([request.args[0] for request in requests])
        for request, output in zip(requests, outputs, strict=True):
            app.backend.mark_as_done(request.id, output, request=request)

    if job.contender == "celery":
        app.task(serve_one, name="serve")
    else:
        # The timer cuts a batch short even while tasks wait, so a short one costs throughput.
        flush = {"flush_every": job.batch, "flush_interval": 0.02 if job.for_latency else 0.1}
        app.task(serve_batch, name="serve", base=Batches, **flush)
    # With one call at a time, any pool but solo only adds a hand-over.
    quiet = ("--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=warning")
    app.worker_main(["worker", "--pool=solo", "--concurrency=1", *quiet])


if __name__ == "__main__":
    _serve(Job.inherited())
