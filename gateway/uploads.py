"""How a POST's body is read: in bounded time, and within a bound on all bodies together."""

import asyncio
import json
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from ..base.codec import MAX_DEPTH
from . import limits
from .errors import RETRY_LATER, ApiError, shorten
from .parsing import parse
from .priority import tier_priority

_FREE_FORM = {"submit": "input", "submit_many": "inputs"}
"""The field that may hold any JSON, by the name of its route."""
RAW_TYPES = ("application/octet-stream", "application/pdf", "image/*", "audio/*", "video/*")
"""A body of such a type is itself a task's input."""
BULKY = (
    *("input", "inputs", "prompt", "messages"),
    *("stop", "cache_salt", "logit_bias", "regex", "response_format", "chat_template_kwargs"),
)


class Allowance:
    """What all bodies in flight share: a number of bytes, and turns at being parsed and sent.

    Bytes count as they arrive, so a caller who only declares a length takes none.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self.turns = asyncio.Semaphore(limits.TURNS)
        self._max_bytes = max(limits.HELD_BYTES, limits.HELD_BODIES * max_body_bytes)
        self._held = 0

    def take(self, count: int, is_small: bool) -> None:
        if self._held + count > self._max_bytes + is_small * limits.RESERVE_BYTES:
            message = (
                f"the gateway holds its limit of {self._max_bytes} bytes of bodies; retry shortly"
            )
            raise ApiError(503, "busy", message, headers=RETRY_LATER)
        self._held += count

    def give_back(self, count: int) -> None:
        self._held -= count


async def timed_chunks(request: Request) -> AsyncIterator[bytes]:
    """A body as it arrives. One that pauses or takes too long raises ApiError."""
    loop, chunks, size = asyncio.get_running_loop(), request.stream(), 0
    end_at = loop.time() + limits.UPLOAD_S
    while True:
        try:
            async with asyncio.timeout_at(min(end_at, loop.time() + limits.UPLOAD_PAUSE_S)):
                chunk = await anext(chunks, None)
        except TimeoutError:
            message = (
                f"the body stopped at {size} bytes; it may pause for "
                f"{limits.UPLOAD_PAUSE_S:g} s and take {limits.UPLOAD_S:g} s in all. Send it again"
            )
            raise ApiError(408, "slow_upload", message, headers={"Connection": "close"}) from None
        if chunk is None:
            return
        size += len(chunk)
        yield chunk


class Upload(Request):
    """A request with a body. It holds a part of the allowance until it is released."""

    def __init__(self, request: Request, free_form: str | None) -> None:
        super().__init__(request.scope, request.receive)
        self._allowance: Allowance = request.app.state.allowance
        self._free_form = free_form
        self._text = bytearray()
        self._taken = 0
        self._held = ExitStack()

    async def body(self) -> bytearray:  # type: ignore[override]  # It can be emptied, unlike bytes.
        async for chunk in timed_chunks(self):
            size = len(self._text) + len(chunk)
            self._allowance.take(len(chunk), size <= limits.SMALL_BODY_BYTES)
            self._taken = size
            self._text += chunk
        return self._text

    async def json(self) -> Any:
        try:
            if len(self._text) <= limits.SMALL_BODY_BYTES:
                fields = json.loads(self._text)
            else:
                await self._take_turn()
                fields = await asyncio.to_thread(parse, self._text, self._free_form)
        except RecursionError:
            message = f"the body is nested too deep; an input may have {MAX_DEPTH} levels"
            raise ApiError(400, "bad_request", message) from None
        self._text.clear()
        if isinstance(fields, dict):
            self._held.callback(fields.clear)
            self.state.tier_priority = tier_priority(fields.get("service_tier"))
        return fields

    async def raw(self) -> bytearray:
        """The whole body, unparsed. It is emptied on release."""
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            message = f"send the file as it is, not with Content-Encoding: {shorten(encoding)}"
            raise ApiError(415, "unsupported_encoding", message)
        if len(await self.body()) > limits.SMALL_BODY_BYTES:
            await self._take_turn()
        self._held.callback(self._text.clear)
        return self._text

    async def _take_turn(self) -> None:
        await self._allowance.turns.acquire()
        self._held.callback(self._allowance.turns.release)

    def release(self, body: BaseModel | None = None) -> None:
        """Free the body once Redis has its tasks, since the wait for their results may be long."""
        for name in BULKY if body else ():
            vars(body).pop(name, None)
        self._held.close()
        self._allowance.give_back(self._taken)
        self._taken = 0


class UploadRoute(APIRoute):
    """A route that takes a POST only as JSON, and gives it to its function as an Upload."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_upload(request: Request) -> Response:
            self._check_type(_media_type(request.headers))
            upload = Upload(request, _FREE_FORM.get(self.name))
            try:
                return await handle(upload)
            except Exception as error:
                # Or the frames, in a cycle with the error, keep the body until a full collection.
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                upload.release()

        return handle_upload if self.methods == {"POST"} else handle

    def _check_type(self, kind: str) -> None:
        # A browser sends forms and plain text to any site without asking it first.
        if kind != "application/json":
            others = f", or a file as {', '.join(RAW_TYPES)}" if self.name == "submit" else ""
            message = f"send the body with Content-Type: application/json{others}"
            raise ApiError(415, "not_json", message)


class RawRoute(UploadRoute):
    """A route for bodies of the RAW_TYPES. It leaves others to a later route with its path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        kind = _media_type(Headers(scope=scope))
        is_raw = kind in RAW_TYPES or f"{kind.partition('/')[0]}/*" in RAW_TYPES
        return super().matches(scope) if is_raw else (Match.NONE, {})

    def _check_type(self, kind: str) -> None:
        """`matches` has checked the type already."""


def _media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()
