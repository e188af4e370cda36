"""A small OpenAI-compatible server, in a process of its own. A request's `prompt` is its script.

Or its `answer` and `status`, or its `events`, are what it gets. Each request is noted in the file
`NAME` as it arrives, and one that is closed early in `NAME-closed`. The file `NAME-state` tells
how the whole server behaves.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from aiohttp import web

USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
REFUSAL = '{\n  "error": {"message": "né", "type": "odd", "param": null, "code": 7}\n}'
CALL = {"index": 0, "id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a"'}}
DELTAS = [
    {"role": "assistant", "content": "é\u2028"},
    {"role": "assistant", "content": "b", "tool_calls": [CALL]},
    {"content": None, "tool_calls": [{"index": 0, "function": {"arguments": ":1}"}}]},
]


class OpenAIServer:
    """The test's end. The port stays bound while the server is down, so nothing else gets it."""

    def __init__(self, rig, name):
        self._rig, self._name, self._process = rig, name, None
        self._reserved = _bind(0)
        self._port = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/v1"

    def start(self, state=""):
        self.behave(state)
        command = [sys.executable, __file__, str(self._port), self._name]
        self._process = subprocess.Popen(command, cwd=self._rig.folder, stdout=subprocess.PIPE)
        with self._process.stdout as said:
            assert said.readline() == b"listening\n"

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def behave(self, state):
        """ "status N [RETRY-AFTER]" for every request, "limit N" each second, "strict", or ""."""
        (new := self._rig.folder / f"{self._name}-new").write_text(state)
        new.replace(self._rig.folder / f"{self._name}-state")

    def has_exited(self):
        return self._process.poll() is not None

    def close(self):
        self.kill()
        self._reserved.close()

    def requests(self, prompt=None):
        every = self._rig.journal(self._name)
        return [one for one in every if prompt in (None, one["body"].get("prompt"))]

    def closed(self):
        return self._rig.journal(f"{self._name}-closed")


def _bind(port):
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    bound.bind(("127.0.0.1", port))
    return bound


def _note(suffix, value):
    with open(sys.argv[2] + suffix, "a") as file:
        file.write(json.dumps(value) + "\n")


async def _gate(name):
    while not os.access(f"gate-{name}", os.F_OK):  # noqa: ASYNC110
        await asyncio.sleep(0.005)


_seen = Counter()


def _state():
    return Path(f"{sys.argv[2]}-state").read_text().split()


def _refusal_of_all(body):
    """The script of the server's own state, if that refuses this request."""
    match state := _state():
        case ["status" | "html" | "say", *_]:
            return state
        case ["limit", each_second]:
            _seen[second := int(time.time())] += 1
            return ["status", "429", "1"] if _seen[second] > int(each_second) else None
        case ["strict"] if "cache_salt" in body:
            return ["echo", "400"]
    return None


async def _answer(request):
    body = await request.json()
    refusal = _refusal_of_all(body)
    noted = {"path": request.path_qs, "body": body, "at": time.time(), "refused": bool(refusal)}
    _note("", noted | dict(request.headers))
    _seen[prompt := str(body.get("prompt"))] += 1
    try:
        if "events" in body:
            return _typed_stream(body["events"])
        if "answer" in body:
            return web.json_response(body["answer"], status=body.get("status", 200))
        return await _act(request, body, refusal or prompt.split(), _seen[prompt] == 1)
    except asyncio.CancelledError:
        _note("-closed", prompt)
        raise


def _typed_stream(events):
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


async def _list_models(request):
    """It is refused, which is an answer, unless a page or a status stands in for the server."""
    state = _state()
    is_replaced = state[:1] in (["html"], ["status"])
    return await _act(request, {}, state if is_replaced else ["status", "405"], is_first=False)


async def _act(request, body, script, is_first):
    key = request.headers.get("Authorization")
    if script[0] == "once":
        script = script[1:] if is_first else ["fine"]
    match script:
        case ["gate", name, *_] if not body.get("stream"):
            await _gate(name)
        case ["status", status, *retry_after]:
            headers = {"Retry-After": " ".join(retry_after)} if retry_after else {}
            headers |= {"Location": "/v1/completions?moved", "Set-Cookie": "who=me"}
            return web.json_response(text=REFUSAL, status=int(status), headers=headers)
        case ["header", status, name, value]:
            return web.json_response(text=REFUSAL, status=int(status), headers={name: value})
        case ["echo", status]:
            return web.json_response({"error": {"message": repr(body)}}, status=int(status))
        case ["say", status, *words]:
            return web.json_response({"error": {"message": " ".join(words)}}, status=int(status))
        case ["nan"]:
            return web.json_response({"data": [{"embedding": [float("nan")]}]})
        case ["quote", status]:
            return web.json_response({"choices": [{"text": key}]}, status=int(status))
        case ["garble"]:
            request.transport.write(f"{key}\r\n\r\n".encode())
            request.transport.close()
        case ["html", status]:
            return web.Response(text="<p>no</p>", status=int(status), content_type="text/html")
        case ["large"]:
            return web.json_response({"text": "x" * 500_000})
        case ["drop"]:
            request.transport.abort()
        case ["crash"]:
            os._exit(1)
    if body.get("stream") and script != ["whole"]:
        return await _stream(request, script)
    choices = [{"index": 0, "text": body.get("prompt"), "finish_reason": "length"}]
    return web.json_response({"choices": choices, "usage": USAGE, "got": body})


async def _stream(request, script):
    async def send(event):
        line = f": ping\r\n\r\ndata:{json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode()
        for at in range(0, len(line), 7):
            await response.write(line[at : at + 7])
            await asyncio.sleep(0)

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    head = {"id": "1", "object": "chat.completion.chunk", "odd": "x"}
    for delta in DELTAS:
        await send(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        match script:
            case ["gate", name]:
                await _gate(name)
            case ["ping"]:
                while True:
                    await response.write(b": still here\n\n")
                    await asyncio.sleep(0.05)
            case ["end-with", *lines]:
                await response.write("\n".join([*lines, "", "data: [DONE]\n\n"]).encode())
                return response
            case ["cut"]:
                return response
            case ["fail", code]:
                await send({"error": {"message": "late", "code": int(code)}})
                return response
    await send(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]})
    await send(head | {"choices": [], "usage": USAGE})
    await response.write(b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    app = web.Application(client_max_size=2**24)
    app.router.add_post("/{path:.*}", _answer)
    app.router.add_get("/v1/models", _list_models)
    listener = _bind(int(sys.argv[1]))
    listener.listen()
    print("listening", flush=True)
    web.run_app(app, sock=listener, print=None, handler_cancellation=True)
