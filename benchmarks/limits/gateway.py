"""What the worst bodies cost a gateway. It reads Linux's /proc."""

import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeVar

from ..figures import Figure, Target
from ..harness import Run, Server, check, gateway, worker

T = TypeVar("T")

_MIB = 2**20
_SIZES = (_MIB // 16 - 100, _MIB * 29 // 100, _MIB * 58 // 100, 32 * _MIB - 100)
"""The largest that is parsed at once, the most messages, the most parts, and the largest."""
_TASK, _BATCH = "/queues/idle/tasks", "/queues/idle/batches"
_CHAT, _TEXTS, _PROMPTS = "/v1/chat/completions", "/v1/embeddings", "/v1/completions"
_MESSAGES, _PARTS = '{"model":"q","messages":[', '{"role":"user","content":['
_MESSAGE, _PART = '{"role":"user","content":"hi"},', '{"type":"text","text":"hi"},'

_BODIES = {
    "empty objects as messages": (_CHAT, _MESSAGES, "{},", "{}]}"),
    "empty lists as messages": (_CHAT, _MESSAGES, "[],", "[]]}"),
    "short messages": (_CHAT, _MESSAGES, _MESSAGE, _MESSAGE[:-1] + "]}"),
    "a message of short parts": (_CHAT, _MESSAGES + _PARTS, _PART, _PART[:-1] + "]}]}"),
    "10,000 messages and short parts": (
        _CHAT,
        _MESSAGES + _MESSAGE * 9_999 + _PARTS,
        _PART,
        _PART[:-1] + "]}]}",
    ),
    "2,048 long texts to embed": (
        _TEXTS,
        '{"model":"q","input":[',
        f'"😀{"a" * 16_380}",',
        '"a"]}',
    ),
    "10,000 inputs": (_BATCH, '{"inputs":[' + "0," * 9_999, " ", "0]}"),
    "a message of long parts with emoji": (
        _CHAT,
        _MESSAGES + _PARTS,
        _PART.replace("hi", "😀" + "a" * 20_000),
        _PART[:-1] + "]}]}",
    ),
    "short texts to embed": (_TEXTS, '{"model":"q","input":[', '"ab",', '"a"]}'),
    "a text to embed with an emoji": (_TEXTS, '{"model":"q","input":"\\n', "a", '😀"}'),
    "2,048 prompts with a long stop": (
        _PROMPTS,
        '{"model":"q","prompt":[' + '"a",' * 2047 + '"a"],"stop":"',
        "a",
        '"}',
    ),
    "a model's name with an emoji": (_TEXTS, '{"input":"a","model":"', "a", '😀"}'),
    "unknown keys": (_TASK, '{"input":1,', '"#":0,', '"a":0}'),
    "one unknown key with an emoji": (_TASK, '{"input":1,"', "a", '😀":0}'),
    "a tenant's name with an emoji": (_BATCH, '{"inputs":[1],"tenant":"', "a", '😀"}'),
    "numbers as inputs": (_BATCH, '{"inputs":[', "0,", "0]}"),
    "lists of empty objects as inputs": (_BATCH, '{"inputs":[', f"[{'{},' * 1200}0],", "0]}"),
    "empty objects in an input": (_TASK, '{"input":[', "{},", "{}]}"),
    "lists 99 deep in an input": (_TASK, '{"input":[', "[" * 99 + "]" * 99 + ",", "0]}"),
    "short floats in an input": (_TASK, '{"input":[', "1e1,", "0]}"),
    "short texts in an input": (_TASK, '{"input":[', '"ab",', "0]}"),
    "keys in an input": (_TASK, '{"input":{', '"#":0,', '"a":0}}'),
    "an image as an input": (_TASK, '{"input":[', f"[{'[0,0,0],' * 1023}[0,0,0]],", "[]]}"),
    "opening brackets": (_TASK, '{"input":', "[", ""),
    "a text as an input": (_TASK, '{"input":"', "a", '"}'),
    "a text with an emoji as an input": (_TASK, '{"input":"\\n€', "a", '\\ud83d\\ude00"}'),
    "a text of escapes as an input": (_TASK, '{"input":"', '\\\\\\"', '"}'),
    "a key with an emoji in an input": (_TASK, '{"input":{"', "a", '😀":0}}'),
}
"""A route, and a body's beginning, repeated part and end. A # stands for a running number."""


class _Watched:
    """A gateway that has served one request."""

    def __init__(self, server: Server) -> None:
        self._status = Path(f"/proc/{server.pid}/status")
        self._port = server.port
        self.ask(_TASK, b'{"input":1}')

    def ask(self, path: str, body: bytes | None = None) -> int:
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            method = "POST" if body else "GET"
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            response.read()
            return response.status

    def watch(self, work: Callable[[], T]) -> tuple[T, int, float]:
        """The work's result, the growth of peak memory in bytes, and the slowest /healthz."""
        self._status.with_name("clear_refs").write_text("5")  # This resets the peak.
        before, slowest = self._bytes("VmRSS"), 0.0
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            while not working.done():
                began = time.perf_counter()
                self.ask("/healthz")
                slowest = max(slowest, time.perf_counter() - began)
                time.sleep(0.01)
        return working.result(), self._bytes("VmHWM") - before, slowest

    def _bytes(self, name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", self._status.read_text())[0])


def answer(inputs: list[Any]) -> list[Any]:
    """A handler with a small output."""
    return [{"text": "", "finish_reason": "stop"}] * len(inputs)


def worst_bodies(run: Run) -> Iterator[Figure]:
    """The growth of a gateway's peak memory for 28 kinds of body, valid and not, against its bound.

    Each kind has a new gateway, and is sent in four sizes up to `max_body_bytes`. Its figure is of
    the size that comes nearest to the bound, which is ten times the body and 20 MiB.
    """
    # The largest bodies go all the way to Redis, which refuses some as over max_input_bytes.
    with worker(run.url, "idle", f"{__name__}:answer"):
        pass
    health_s = []
    with worker(run.url, "q", f"{__name__}:answer"):
        for what, (path, *pattern) in _BODIES.items():
            with gateway(run.url) as server:
                figure, slowest_s = _bodies(_Watched(server), what, path, pattern)
            health_s.append(slowest_s)
            yield figure
    yield Figure("the slowest `/healthz` meanwhile", [max(health_s)], "s", target=Target(most=1))


def _bodies(watched: _Watched, what: str, path: str, pattern: list[str]) -> tuple[Figure, float]:
    """The figure for one kind of body, and the seconds of the slowest /healthz."""
    figures, slowest_s = [], 0.0
    for size in _SIZES:
        body = _fill(size, *(part.encode() for part in pattern))
        status, grown, health_s = watched.watch(partial(watched.ask, path, body))
        check(status < 500, f"the gateway, for {what}")
        mib, slowest_s = len(body) / _MIB, max(slowest_s, health_s)
        note = f"{mib:.2f} MiB, answered with {status}"
        figures.append(
            Figure(what, [grown / _MIB], "MiB", [10 * mib + 20], Target(most=1), note=note)
        )
    return max(figures, key=lambda figure: figure.ratios), slowest_s


def _fill(size: int, start: bytes, part: bytes, end: bytes) -> bytes:
    room = size - len(start) - len(end)
    if b"#" not in part:
        return start + part * (room // len(part)) + end
    form = part.replace(b"#", b"%06x")
    return start + b"".join(form % number for number in range(room // len(form % 0))) + end
