"""Answers: JSON, and server-sent events. No work for an answer outlasts its caller."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar
from urllib.parse import quote

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from ...base.values import codec
from ...base.values.json_lines import on_one_line
from ..access.record import current_request
from ..errors import RETRY_LATER, ApiError

T = TypeVar("T")

COMMENT = b":\n\n"
_PING_S, _WATCH_AFTER_S = 15.0, 0.2
_LIGHT_BYTES = 2**18
_KEPT_IN_HEADER = "!\"#$&'()*+/:;<=>?@[\\]^`|"


class CutShort(ApiError):
    """The caller has left, and reads nothing, or the gateway is stopping."""

    def __init__(self) -> None:
        super().__init__(503, "stopping", "the gateway is stopping", headers=RETRY_LATER)


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(codec.encode(body, "json"), status, headers, "application/json")


def note_versions(versions: Iterable[str | None]) -> None:
    """Have the answer name the model versions that made it. There are several only in a reload."""
    if names := [quote(name, _KEPT_IN_HEADER) for name in dict.fromkeys(versions) if name]:
        current_request.get().answer_headers["X-Jitney-Model-Version"] = ", ".join(names)


async def build(output_bytes: int, make: Callable[[], T]) -> T:
    """Make an answer from outputs: in a thread if they are large, so that others go on."""
    return make() if output_bytes <= _LIGHT_BYTES else await asyncio.to_thread(make)


async def while_connected(
    receive: Receive, work: Awaitable[T], stop: asyncio.Event, timeout: float | None = None
) -> T:
    """Do the work, or raise CutShort if the caller leaves, `stop` is set or the time is up.

    The body must have been read. Nothing is watched for at first, since that costs more than a
    quick answer does.
    """
    working, watching = asyncio.current_task(), list[asyncio.Task[bool]]()
    assert working
    loop, after_s = working.get_loop(), min(_WATCH_AFTER_S, timeout or _WATCH_AFTER_S)

    async def watch() -> bool:
        leaving, stopping = loop.create_task(_leaving(receive)), loop.create_task(stop.wait())
        await first_to_end(leaving, stopping, timeout=timeout and timeout - after_s)
        return working.cancel()

    timer = loop.call_later(after_s, lambda: watching.append(loop.create_task(watch())))
    try:
        return await work
    except asyncio.CancelledError:
        has_cut = watching and watching[0].done() and not watching[0].cancelled()
        if has_cut and not working.uncancel():
            raise CutShort from None
        raise
    finally:
        timer.cancel()
        for task in watching:
            task.cancel()


async def _leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def first_to_end(*rivals: asyncio.Task[Any], timeout: float | None = None) -> None:
    """Wait until one has ended, and cancel the others."""
    try:
        await asyncio.wait(rivals, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for rival in rivals:
            rival.cancel()
        await asyncio.gather(*rivals, return_exceptions=True)


def event(data: bytes, name: str = "", event_id: str = "") -> bytes:
    """`data` must be compact JSON."""
    fields = (f"{key}: {value}\n" for key, value in (("event", name), ("id", event_id)) if value)
    return b"%sdata: %s\n\n" % ("".join(fields).encode(), on_one_line(data))


def error_event(error: ApiError) -> bytes:
    return event(error.body(), "error")


class EventStream(StreamingResponse):
    """Notices that its caller has left, and pings so that proxies keep it open.

    sse-starlette took 2.5 times the CPU for each event, and 4.7 times for a stream of 20. It also
    patches uvicorn to end all streams at a signal, where some of ours get time to finish.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        stop: asyncio.Event,
        write_error: Callable[[ApiError], bytes] = error_event,
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers)
        self._events = events
        self._stop = stop
        self._write_error = write_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def ping() -> None:
            while True:
                await asyncio.sleep(_PING_S)
                await send({"type": "http.response.body", "body": COMMENT, "more_body": True})

        async def send_in_turn(message: Message) -> None:
            await send(message)
            await asyncio.sleep(0)  # Or readers with a backlog would keep all others waiting.

        pinging = asyncio.create_task(ping())
        try:
            async with aclosing(self._events):
                await while_connected(receive, self.stream_response(send_in_turn), self._stop)
        except CutShort as error:
            await send({"type": "http.response.body", "body": self._write_error(error)})
        finally:
            pinging.cancel()
