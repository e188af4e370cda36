"""Every way in against `map`, with small inputs and with large ones."""

import asyncio
import base64
import itertools
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

import redis
from celery import Celery
from msgspec.json import decode, encode

from jitney import AsyncQueue, Queue

from ..figures import Figure, ratios, spread
from ..harness import JITNEY, Run, check, gateway, until, workers
from ..peers.clients import routes
from ..peers.clients.base import AsyncClient, BlockingClient
from ..sending import numbered

_CONNECTIONS, _A_REQUEST, _WINDOW = 64, 64, 1024
_LARGE_BYTES, _LARGE_COUNT = 100_000, 256


class Way(NamedTuple):
    small_inputs: int
    """How many small inputs a turn has."""
    send: Callable[[Any], list[Any]]
    """It returns the outputs, and is timed."""
    prepare: Callable[[list[str]], Any] = list
    """From the inputs to what `send` takes. It is not timed."""

    def rate(self, what: str, inputs: list[str]) -> float:
        prepared = self.prepare(inputs)
        began = time.perf_counter()
        outputs = self.send(prepared)
        seconds = time.perf_counter() - began
        check(outputs == routes.tails(inputs), what)
        return len(inputs) / seconds


def every_way_in(run: Run) -> Iterator[Figure]:
    """Every way in, with inputs of 32 bytes and of 100 KB, in 3 rounds.

    The handlers return an input's last 32 characters. A turn has 256 large inputs, or enough small
    ones for about half a second. HTTP has 64 connections with one input a request, or 4 with 64
    inputs for `/queues/Q/batches`. The Batch API is timed from the upload to the download, and
    `jitney map` with its start. Celery has task events on, and its messages are also sent ready
    made, with LPUSH, to leave out what its client costs.
    """
    with _all_ways(run.url) as ways:
        for name, way in ways.items():
            way.rate(name, numbered(256))
        for size, label in ((routes.TAIL, "32 bytes"), (_LARGE_BYTES, "100 KB")):
            rates: dict[str, list[float]] = {name: [] for name in ways}
            for _, (name, way) in itertools.product(range(3), ways.items()):
                count = _LARGE_COUNT if size == _LARGE_BYTES else way.small_inputs
                rates[name].append(way.rate(name, numbered(count, size)))
            for name, own in rates.items():
                share = f"{spread(ratios(own, rates['`map`']))} of `map`"
                yield Figure(f"inputs of {label}", own, "tasks/s", who=name, note=share)


@contextmanager
def _all_ways(url: str) -> Iterator[dict[str, Way]]:
    tails, shaped = (
        (f"{routes.__name__}:{name}", "--max-batch-size", "64") for name in ("tails", "shaped")
    )
    served = ("plain", *tails), ("bridged", *tails, "--celery"), (routes.SHAPED, *shaped)
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(workers(url, *served))
        server, folder = enter(redis.Redis.from_url(url)), enter(tempfile.TemporaryDirectory())
        yield {
            **enter(_python(url)),
            "plain `XADD`": Way(10_000, partial(_xadd, server)),
            **enter(_celery(url, server)),
            **enter(_http(enter(gateway(url)).port)),
            "`jitney map`": Way(100_000, partial(_map_file, url), partial(_write_file, folder)),
        }


@contextmanager
def _python(url: str) -> Iterator[dict[str, Way]]:
    def many(inputs: list[str]) -> list[Any]:
        return [task.result() for task in queue.submit_many(inputs)]

    def job(inputs: list[str]) -> list[Any]:
        outputs = list((sent := queue.submit_job(inputs)).results())
        sent.delete()
        return outputs

    def from_threads(inputs: list[str]) -> list[Any]:
        def caller(some: list[str]) -> list[Any]:
            return [queue.submit(one).result() for one in some]

        return [*itertools.chain(*pool.map(caller, _cut(inputs, len(inputs) // _CONNECTIONS)))]

    async def call(value: str) -> Any:
        return await (await twin.submit(value)).result()

    twin = AsyncQueue("plain", url)
    with (
        Queue("plain", url) as queue,
        ThreadPoolExecutor(_CONNECTIONS) as pool,
        asyncio.Runner() as runner,
    ):
        yield {
            "`map`": Way(50_000, lambda inputs: list(queue.map(inputs))),
            "`submit_many`": Way(20_000, many),
            "a job": Way(50_000, job),
            "`submit` from 64 threads": Way(4096, from_threads),
            "`submit` from 64 coroutines": Way(8192, AsyncClient(runner, call, 64).saturate),
        }
        runner.run(twin.close())


def _xadd(server: Any, inputs: list[str]) -> list[Any]:
    """With redis-py, in pipelines of 64, and with a window as that of `map`."""
    name = secrets.token_hex(8)
    replies, after, ids, outputs = f"jitney:{{plain}}:results:{name}", b"0", [], {}
    pages = _cut(inputs, _A_REQUEST)[::-1]
    while len(outputs) < len(inputs):
        while pages and len(ids) - len(outputs) < _WINDOW:
            pipeline = server.pipeline(transaction=False)
            for text in pages.pop():
                pipeline.xadd("jitney:{plain}:tasks", {"input": encode(text), "reply_to": name})
            ids += pipeline.execute()
        for _, results in server.xread({replies: after}, block=1000):
            after = results[-1][0]
            outputs |= {fields[b"id"]: fields.get(b"output", b"null") for _, fields in results}
    server.unlink(replies)
    return [decode(outputs[task_id]) for task_id in ids]


@contextmanager
def _celery(url: str, server: Any) -> Iterator[dict[str, Way]]:
    """Celery's client costs more than all else, so messages are also made and read without it."""

    def send(text: str, queue: str = "bridged") -> str:
        return sender.send_task("serve", [text], queue=queue, producer=producer).id

    def wait(task_id: str) -> Any:
        until((result := reader.AsyncResult(task_id)).ready)
        return result.get()

    def messages_of(inputs: list[str]) -> dict[str, bytes]:
        messages = {}
        for text in inputs:
            task_id = secrets.token_hex(18)
            body = base64.b64encode(encode([[text], {}, canvas]))
            headers = model["headers"] | {"id": task_id, "root_id": task_id}
            message = model | {"body": body.decode(), "headers": headers}
            messages[f"celery-task-meta-{task_id}"] = encode(message)
        return messages

    def push(messages: dict[str, bytes]) -> list[Any]:
        for page in _cut([*messages.values()], _A_REQUEST):
            server.lpush("bridged", *page)
        outputs = []
        for keys in _cut([*messages], _WINDOW):
            until(partial(server.exists, keys[-1]), every_s=0.005)
            until(lambda keys=keys: server.exists(*keys) == len(keys))
            outputs += [decode(stored)["result"] for stored in server.mget(keys)]
        return outputs

    # As for the peers, the app that sends has no backend, or it would subscribe to each result.
    sender = Celery(broker=url, set_as_current=False)
    reader = Celery(broker=url, backend=url, set_as_current=False)
    with closing(sender), closing(reader), sender.producer_or_acquire() as producer:
        send("a" * routes.TAIL, queue="unserved")
        model = decode(server.rpop("unserved"))
        *_, canvas = decode(base64.b64decode(model["body"]))
        yield {
            "Celery's client": Way(1024, BlockingClient(send, wait).saturate),
            "Celery's messages, made beforehand": Way(5000, push, messages_of),
        }


@contextmanager
def _http(port: int) -> Iterator[dict[str, Way]]:
    def in_batches(inputs: list[str]) -> list[Any]:
        return [*itertools.chain(*batches.saturate(_cut(inputs, _A_REQUEST)))]

    with ExitStack() as stack:
        tasks = stack.enter_context(routes.task_route("plain").client(port, _CONNECTIONS))
        batches = stack.enter_context(routes.batch_route("plain").client(port, 4))
        ways = {
            "`/queues/Q/tasks`": Way(3000, tasks.saturate),
            "`/queues/Q/batches`": Way(15_000, in_batches),
        }
        for route in routes.INFERENCE:
            client = stack.enter_context(route.client(port, _CONNECTIONS))
            ways[f"`{route.path}`"] = Way(2000, client.saturate)
        yield ways | {"the Batch API": Way(10_000, partial(_batch_api, port), _batch_file)}


def _batch_file(inputs: list[str]) -> bytes:
    common = {"method": "POST", "url": routes.EMBEDDINGS.path}
    lines = (
        encode(common | {"custom_id": str(number), "body": routes.EMBEDDINGS.body(text)})
        for number, text in enumerate(inputs)
    )
    return routes.form(b"\n".join(lines), purpose="batch")


def _batch_api(port: int, upload: bytes) -> list[Any]:
    def ask(path: str, body: bytes | None = None, kind: str = "application/json") -> bytes:
        request = Request(f"http://127.0.0.1:{port}/v1/{path}", body, {"content-type": kind})
        with urlopen(request) as answer:
            return answer.read()

    file = decode(ask("files", upload, routes.FORM))["id"]
    fields = {"input_file_id": file, "endpoint": routes.EMBEDDINGS.path, "completion_window": "24h"}
    batch = decode(ask("batches", encode(fields)))
    while batch["status"] == "in_progress":
        time.sleep(0.02)
        batch = decode(ask(f"batches/{batch['id']}"))
    lines = ask(f"files/{batch['output_file_id']}/content").splitlines()
    return [routes.EMBEDDINGS.output(decode(line)["response"]["body"]) for line in lines]


def _write_file(folder: str, inputs: list[str]) -> Path:
    source = Path(tempfile.mkdtemp(dir=folder), "in.txt")
    source.write_text("\n".join(inputs))
    return source


def _map_file(url: str, source: Path) -> list[Any]:
    output = source.with_name("out.jsonl")
    command = [sys.executable, *JITNEY, "map", "plain", source, "--output", output]
    subprocess.run([*command, "--redis-url", url], check=True, stderr=subprocess.DEVNULL)
    return [decode(line)["output"] for line in output.read_bytes().splitlines()]


def _cut(items: list[Any], size: int) -> list[list[Any]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
