"""Requests to the server, and what each way of failing means for a task."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import aiohttp
from msgspec.structs import replace

from ...base.engine import Failing
from ...base.records import Failure
from ...base.values import codec
from ..remote.connections import (
    CONNECT_S,
    KEEP_ALIVE_S,
    LOST,
    NOT_SENT,
    new_session,
    task_headers,
)
from ..remote.refusals import kind_of, refused, retry_after_s
from .answers import Choices, bad_answer, error_status
from .endpoint import Endpoint
from .events import EventReader
from .requests import Request
from .typed_events import LAST_TYPES, ResponsePlaces
from .watch import ServerWatch

_MAX_ERROR_BYTES = 2**16


class Server:
    """The connections to one server. All that it says has the key taken out before it is read."""

    _pooled: aiohttp.ClientSession
    _unpooled: aiohttp.ClientSession
    """The watch uses this, since a pooled connection may be dead. So do streams, since llama.cpp
    closes their connections without saying so."""
    _watch: ServerWatch

    def __init__(self, endpoint: Endpoint, max_bytes: int) -> None:
        self._endpoint = endpoint
        self._max_bytes = max_bytes
        self.is_llama_cpp = False
        """Whether it has said that it is llama.cpp. It is asked before it gets any task."""

    @asynccontextmanager
    async def connect(self, tell: Callable[[str], None]) -> AsyncIterator[None]:
        self._watch = ServerWatch(self._why_down, tell)
        self._pooled = new_session(self._endpoint.headers, keepalive_timeout=KEEP_ALIVE_S)
        self._unpooled = new_session(self._endpoint.headers, force_close=True)
        watching = asyncio.create_task(self._watch.run())
        async with self._pooled, self._unpooled:
            try:
                yield
            finally:
                watching.cancel()
                await asyncio.wait([watching])

    async def post(self, request: Request) -> AsyncGenerator[tuple[bool, dict[str, Any]]]:
        """Each event with True, or else the whole answer with False. It raises only Failing."""
        session = self._unpooled if request.streams else self._pooled
        url = self._endpoint.url(request.path)
        headers = task_headers()
        if request.is_anthropics:
            headers |= self._endpoint.anthropic_headers | dict(request.headers)
        try:
            async with session.post(
                url, data=request.body, headers=headers, allow_redirects=False
            ) as response:
                self._watch.record("")
                if not 200 <= response.status < 300:
                    said = await _read(response, _MAX_ERROR_BYTES)
                    raise self._refusal(response.status, said, response.headers)
                if response.content_type == "text/event-stream":
                    async with aclosing(self._events(response)) as events:
                        async for event in events:
                            yield True, event
                else:
                    said = await _read(response, self._max_bytes)
                    self._check_size(len(said))
                    yield False, self._parse(said)
        except NOT_SENT as error:
            self._watch.record(_why_down(error))
            raise Failing(refused("unavailable", "the server does not answer")) from None
        except LOST as error:
            # The error's own text may quote the server, or name its address.
            reason = f"the connection to the server was lost: {type(error).__name__}"
            is_up = await self._watch.is_up()
            raise Failing(refused("failed" if is_up else "cut_off", reason)) from None

    async def is_replaced(self, timeout_s: float) -> bool:
        """Whether even the list of models is a web page, a redirect or a bare 404."""
        url, limit = self._endpoint.url("/models"), aiohttp.ClientTimeout(total=timeout_s)
        with suppress(*LOST):
            async with self._unpooled.get(url, allow_redirects=False, timeout=limit) as response:
                if response.status == 404 or response.status < 300:
                    return not (await _read(response, 0)).lstrip().startswith((b"{", b"["))
                return response.status < 400
        return False

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncGenerator[dict[str, Any]]:
        reader, size, choices, places = EventReader(), 0, Choices(), ResponsePlaces()
        while piece := await response.content.readany():
            self._check_size(size := size + len(piece))
            for data, is_error in reader.feed(piece):
                if data == b"[DONE]":
                    return
                event = self._parse(data, is_error)
                if event.get("type") == "ping":  # Anthropic's keep-alive.
                    continue
                choices.follow(event)
                places.complete(event)
                yield event
                if event.get("type") in LAST_TYPES:
                    return
        if not choices.have_ended:
            raise aiohttp.ServerDisconnectedError

    def _parse(self, said: bytes, is_error: bool = False) -> dict[str, Any]:
        answer = None
        with suppress(codec.CodecError):
            answer = codec.decode(self._endpoint.hide_key(said, is_error=False), "json")
        if status := error_status(answer, is_error):  # It failed after it had sent its 200.
            raise self._refusal(status, said, {})
        if not isinstance(answer, dict):
            raise bad_answer(_why_unreadable(said))
        return answer

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            message = f"the server's answer is over max_output_bytes, which is {self._max_bytes}"
            raise Failing(Failure("error", "invalid_output", message))

    def _refusal(self, status: int, said: bytes, headers: Mapping[str, str]) -> Failing:
        reason = f"the server answered {status}"
        if status < 400:
            return bad_answer(f"{reason}, and proxy follows no redirect")
        said = self._endpoint.hide_key(said, is_error=True)[:_MAX_ERROR_BYTES]
        text, kind = said.decode(errors="replace"), kind_of(status)
        should_retry = headers.get("x-should-retry")
        if kind == "limited" and "insufficient_quota" in text:
            kind, reason = "denied", f"{reason}, since the account's quota is spent"
        elif kind is None and should_retry == "true":
            kind = "failed"
        elif (kind == "failed" or status == 502) and should_retry == "false":
            kind = None
        if kind is None:
            return Failing(Failure("error", f"http_{status}", text))
        failure = refused(kind, reason, text[:1000], retry_after_s(headers))
        # If this turns out to be the request's own fault, its caller gets the server's answer.
        return Failing(
            replace(failure, code=f"http_{status}", error=text) if status == 403 else failure
        )

    async def _why_down(self) -> str:
        """Any HTTP answer will do."""
        url, limit = self._endpoint.url("/models"), aiohttp.ClientTimeout(total=CONNECT_S)
        try:
            async with self._unpooled.get(url, allow_redirects=False, timeout=limit) as response:
                self.is_llama_cpp |= response.headers.get("Server") == "llama.cpp"
                return ""
        except Exception as error:  # Whatever it is, the watch must go on.
            return _why_down(error)


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body, or if it is over `limit`, enough of it to hold any key that begins within."""
    try:
        return await response.content.readexactly(limit + _MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as ended:
        return ended.partial


def _why_unreadable(said: bytes) -> str:
    """Python's parser reads the numbers that JSON lacks, and so can tell of them."""
    numbers: list[str] = []
    with suppress(ValueError, RecursionError):
        json.loads(said, parse_constant=numbers.append)
    if numbers:
        return f"the server's answer holds {numbers[0]}, which is no JSON; its model may overflow"
    return "the server's answer is not a JSON object; is url its base URL?"


def _why_down(error: Exception) -> str:
    """The reason for the log. It quotes only an error from before the key was sent."""
    is_unsent = isinstance(error, aiohttp.ClientConnectorError)
    return f"the server does not answer: {error if is_unsent else type(error).__name__}"
