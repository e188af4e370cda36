"""What a server keeps of its throughput behind `proxy`. As a module, it is that server."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from jitney import Queue

from .harness import ROOT, Row, check, compare, interleave, until, worker

Body = dict[str, Any]

_SLOTS, _TOKEN_S, _ROUNDS = 32, 0.02, 3
_BODY = {"model": "q", "messages": [{"role": "user", "content": "word " * 200}]}
_SHORT = [_BODY | {"max_tokens": 5, "stream": False}] * 30 * _SLOTS
_STREAMS = [_BODY | {"max_tokens": 8 + 7 * n % 17, "stream": True} for n in range(12 * _SLOTS)]
_PATH = "/chat/completions"
_ALLOWED_PER_S, _LIMITED_ROWS = 20, 1000


def throughput(url: str) -> Iterator[Row]:
    """The server runs 32 requests at once, each at 50 tokens a second. Others wait in it."""
    with _started("-m", "benchmarks.proxy") as direct:
        flags = "--option", f"url={direct}/v1", "--max-batch-size", str(_SLOTS)
        gateway = "-P", "-m", "jitney.cli", "gateway", "--port", "0", "--redis-url", url
        with worker(url, "q", "proxy", *flags), _started(*gateway) as front, Queue("q", url) as q:

            def mapped(bodies: list[Body]) -> None:
                outputs = q.map({"path": _PATH, "body": body} for body in bodies)
                check(sum("choices" in output for output in outputs) == len(bodies), "proxy")

            for what, bodies, ours in (
                ("of 100 ms each, from map", _SHORT, mapped),
                ("that stream 8 to 24 tokens, through the gateway", _STREAMS, partial(_ask, front)),
            ):
                ways = {"ours": partial(ours, bodies), "direct": partial(_ask, direct, bodies)}
                seconds = interleave(ways, _ROUNDS).values()
                yield compare(f"proxy: requests {what}", len(bodies), "a second", *seconds, 0.95)


def under_a_rate_limit(url: str) -> Iterator[Row]:
    """The server takes 20 requests in each second of its clock, and answers the others with 429."""
    with (
        _started("-m", "benchmarks.proxy") as direct,
        worker(url, "q", "proxy", "--option", f"url={direct}/v1"),
        Queue("q", url) as queue,
    ):
        began = time.perf_counter()
        outputs = list(
            queue.submit_job([{"path": "/embeddings", "body": {}}] * _LIMITED_ROWS).results()
        )
        seconds = [time.perf_counter() - began], [_LIMITED_ROWS / _ALLOWED_PER_S]
    yield compare(
        "proxy: a job, against the server's limit", _LIMITED_ROWS, "a second", *seconds, 0.9
    )
    refused = 1 - _LIMITED_ROWS / max(output["requests"] for output in outputs)
    yield Row("its requests that are refused", f"{refused:.0%}", target="20%", met=refused < 0.2)


@contextmanager
def _started(*arguments: str) -> Iterator[str]:
    """The URL of a server that gives it in the first line of its log."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stderr=log)
        try:
            until(lambda: b"\n" in Path(log.name).read_bytes())
            yield json.loads(Path(log.name).read_bytes().partition(b"\n")[0])["url"]
        finally:
            process.terminate()
            process.wait()


def _ask(base: str, bodies: list[Body]) -> None:
    asyncio.run(_ask_all(base, bodies))


async def _ask_all(base: str, bodies: list[Body]) -> None:
    """Twice as many callers as the server has slots, so that it never waits for one."""

    async def ask(body: Body) -> None:
        async with session.post(f"{base}/v1{_PATH}", json=body) as response:
            said = await response.read()
        check(said.endswith(b"[DONE]\n\n") if body["stream"] else b"choices" in said, base)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=2 * _SLOTS)) as session:
        await asyncio.gather(*map(ask, bodies))


def _serve() -> None:
    slots, by_second = asyncio.Semaphore(_SLOTS), Counter[int]()

    async def chat(request: web.Request) -> web.StreamResponse:
        body, loop = await request.json(), asyncio.get_running_loop()
        async with slots:
            if not body["stream"]:
                await asyncio.sleep(body["max_tokens"] * _TOKEN_S)
                message = {"content": "word " * body["max_tokens"]}
                return web.json_response({"choices": [{"index": 0, "message": message}]})
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            began = loop.time()
            for count in range(1, body["max_tokens"] + 1):
                await asyncio.sleep(began + count * _TOKEN_S - loop.time())
                await response.write(b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n')
            await response.write_eof(b"data: [DONE]\n\n")
            return response

    async def limited(_: web.Request) -> web.Response:
        by_second[second := int(time.time())] += 1
        if by_second[second] > _ALLOWED_PER_S:
            return web.Response(status=429, headers={"Retry-After": "1"})
        return web.json_response({"requests": by_second.total()})

    app = web.Application()
    app.router.add_post("/v1/embeddings", limited)
    app.router.add_post(f"/v1{_PATH}", chat)
    listener = socket.create_server(("127.0.0.1", 0))
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), file=sys.stderr)
    web.run_app(app, sock=listener, print=None)


if __name__ == "__main__":
    _serve()
