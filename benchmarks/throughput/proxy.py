"""What a server keeps of its throughput behind `proxy`. As a module, it is that server."""

import asyncio
import json
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import aiohttp
from aiohttp import web

from jitney import Queue

from ..figures import Figure, Target, compare_rates
from ..harness import Run, check, gateway, interleave, listening, worker

Body = dict[str, Any]

_SLOTS, _TOKEN_S, _ROUNDS = 32, 0.02, 3
_BODY = {"model": "q", "messages": [{"role": "user", "content": "word " * 200}]}
_SHORT = [_BODY | {"max_tokens": 5, "stream": False}] * 30 * _SLOTS
_STREAMS = [_BODY | {"max_tokens": 8 + 7 * n % 17, "stream": True} for n in range(12 * _SLOTS)]
_PATH = "/chat/completions"
_ALLOWED_PER_S, _LIMITED_ROWS = 20, 1000


def against_direct(run: Run) -> Iterator[Figure]:
    """A server behind `proxy`, against calling it directly, in 3 rounds.

    The server is simulated. It runs 32 requests at once at 50 tokens a second, and has twice as
    many callers. Requests take 100 ms through `map`, or stream 8 to 24 tokens through the gateway.
    """
    with (
        listening("-m", __name__) as direct,
        worker(run.url, "q", *_proxy(direct.url), "--max-batch-size", str(_SLOTS)),
        gateway(run.url) as front,
        Queue("q", run.url) as queue,
    ):

        def mapped(bodies: list[Body]) -> None:
            outputs = queue.map({"path": _PATH, "body": body} for body in bodies)
            check(sum("choices" in output for output in outputs) == len(bodies), "proxy")

        ways: dict[str, tuple[list[Body], Callable[[list[Body]], None]]] = {
            "a server behind `proxy`, through `map`": (_SHORT, mapped),
            "the same, streamed through the gateway": (_STREAMS, partial(_ask, front.url)),
        }
        for what, (bodies, send) in ways.items():
            sides = {"ours": partial(send, bodies), "direct": partial(_ask, direct.url, bodies)}
            ours, theirs = interleave(sides, _ROUNDS).values()
            yield compare_rates(what, len(bodies), "requests/s", ours, theirs, 0.95)


def under_a_rate_limit(run: Run) -> Iterator[Figure]:
    """One job of 1,000 requests through `proxy`, against its server's rate limit.

    The server takes 20 requests in each second of its clock, and answers the others with 429 and
    `Retry-After: 1`. The worker has the default settings.
    """
    requests = [{"path": "/embeddings", "body": {}}] * _LIMITED_ROWS
    with (
        listening("-m", __name__) as direct,
        worker(run.url, "q", *_proxy(direct.url)),
        Queue("q", run.url) as queue,
    ):
        began = time.perf_counter()
        outputs = list(queue.submit_job(requests).results())
        rate = _LIMITED_ROWS / (time.perf_counter() - began)
    yield Figure("a job under a rate limit", [rate], "requests/s", [_ALLOWED_PER_S], Target(0.9))
    refused = 100 - 100 * _LIMITED_ROWS / max(output["requests"] for output in outputs)
    yield Figure("its requests that are refused", [refused], "%", target=Target(most=20))


def _proxy(server: str) -> tuple[str, ...]:
    return "proxy", "--option", f"url={server}/v1"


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
