"""The least that a durable Streams worker can do: read a batch, publish it, acknowledge it.

It is plain pipelined redis-py, with no ids, limits, fairness, fencing or recovery.
"""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import msgspec
import redis

from ..handlers import noop

_TASKS, _RESULTS, _GROUP = "bare:tasks", "bare:results", "workers"

Handler = Callable[[list[Any]], list[Any]]


class BareProducer:
    """Results carry no ids, so they are matched to inputs by their order."""

    def __init__(self, client: Any, window: int) -> None:
        self._client = client
        self._window = window
        self._cursor = b"0"

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Send the inputs through the loop, a window at a time at most."""
        outputs: list[Any] = []
        sent = 0
        while len(outputs) < len(inputs):
            values = inputs[sent : len(outputs) + self._window]
            sent += len(values)
            outputs += self.exchange(values)
        self._client.unlink(_RESULTS)
        self._cursor = b"0"
        return outputs

    def send(self, values: Iterable[Any]) -> None:
        self._pipeline(values).execute()

    def exchange(self, values: Iterable[Any] = ()) -> list[Any]:
        """In one round trip, send the values and wait up to a second for any new outputs."""
        pipeline = self._pipeline(values).xread({_RESULTS: self._cursor}, block=1000)
        for _, entries in pipeline.execute()[-1]:
            self._cursor = entries[-1][0]
            return [msgspec.msgpack.decode(fields[b"output"]) for _, fields in entries]
        return []

    def _pipeline(self, values: Iterable[Any]) -> Any:
        pipeline = self._client.pipeline(transaction=False)
        for value in values:
            pipeline.xadd(_TASKS, {"input": msgspec.msgpack.encode(value)})
        return pipeline


@contextmanager
def bare_loop(
    url: str, batch: int, window: int, handler: Handler = noop, overlapped: bool = False
) -> Iterator[BareProducer]:
    """Run the loop in a process. Overlapped, it talks to Redis while the handler runs."""
    client: Any = redis.Redis.from_url(url, protocol=2)
    client.xgroup_create(_TASKS, _GROUP, 0, mkstream=True)
    serve = _serve_overlapped if overlapped else _serve
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(url, batch, handler))
    process.start()
    try:
        yield BareProducer(client, window)
    finally:
        process.kill()
        process.join()


def _serve(url: str, batch: int, handler: Handler) -> None:
    client = redis.Redis.from_url(url, protocol=2)
    while True:
        ids, inputs = _read(client, batch)
        _publish(client, ids, handler(inputs))


def _serve_overlapped(url: str, batch: int, handler: Handler) -> None:
    client = redis.Redis.from_url(url, protocol=2)
    reader, publisher = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    ahead = reader.submit(_read, client, batch)
    while True:
        ids, inputs = ahead.result()
        ahead = reader.submit(_read, client, batch)
        publisher.submit(_publish, client, ids, handler(inputs))


def _read(client: Any, batch: int) -> tuple[list[bytes], list[Any]]:
    while True:
        for _, entries in client.xreadgroup(_GROUP, "one", {_TASKS: ">"}, batch, block=1000):
            inputs = [msgspec.msgpack.decode(fields[b"input"]) for _, fields in entries]
            return [entry_id for entry_id, _ in entries], inputs


def _publish(client: Any, ids: list[bytes], outputs: list[Any]) -> None:
    pipeline = client.pipeline(transaction=False)
    for entry_id, output in zip(ids, outputs, strict=True):
        pipeline.xadd(_RESULTS, {"id": entry_id, "output": msgspec.msgpack.encode(output)})
    pipeline.xack(_TASKS, _GROUP, *ids).xdel(_TASKS, *ids).execute()
