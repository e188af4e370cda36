"""The least that a durable Streams worker can do: read a batch, publish it, acknowledge it.

It is plain pipelined redis-py, with no ids, limits, fairness, fencing or recovery.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import redis

_TASKS, _RESULTS, _GROUP = "bare:tasks", "bare:results", "workers"


@contextmanager
def bare_loop(url: str, batch: int, window: int) -> Iterator[Callable[[list[Any]], list[Any]]]:
    """Yields a function that sends inputs through the loop, `window` at a time at most."""
    client: Any = redis.Redis.from_url(url, protocol=2)
    client.xgroup_create(_TASKS, _GROUP, 0, mkstream=True)
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(url, batch))
    process.start()

    def run(inputs: list[Any]) -> list[Any]:
        outputs: list[Any] = []
        sent, cursor = 0, b"0"
        while len(outputs) < len(inputs):
            pipeline = client.pipeline(transaction=False)
            for value in inputs[sent : len(outputs) + window]:
                pipeline.xadd(_TASKS, {"input": msgspec.msgpack.encode(value)})
                sent += 1
            pipeline.xread({_RESULTS: cursor}, block=1000)
            for _, entries in pipeline.execute()[-1]:
                outputs += [msgspec.msgpack.decode(fields[b"output"]) for _, fields in entries]
                cursor = entries[-1][0]
        client.unlink(_RESULTS)
        return outputs

    try:
        yield run
    finally:
        process.kill()
        process.join()


def _serve(url: str, batch: int) -> None:
    client: Any = redis.Redis.from_url(url, protocol=2)
    while True:
        for _, entries in client.xreadgroup(_GROUP, "one", {_TASKS: ">"}, batch, block=1000):
            pipeline = client.pipeline(transaction=False)
            for entry_id, fields in entries:
                output = msgspec.msgpack.encode(msgspec.msgpack.decode(fields[b"input"]))
                pipeline.xadd(_RESULTS, {"id": entry_id, "output": output})
            ids = [entry_id for entry_id, _ in entries]
            pipeline.xack(_TASKS, _GROUP, *ids).xdel(_TASKS, *ids).execute()
