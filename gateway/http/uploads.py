"""Reads a POST's body, with a time limit and a limit on the bytes of all bodies together."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import Request
from pydantic import BaseModel
from starlette.types import Receive, Scope

from ...base.values.codec import MAX_DEPTH
from .. import limits
from ..errors import RETRY_LATER, ApiError, shorten
from ..headers import header
from ..priority import tier_priority
from .connections import HAS_ARRIVED
from .form import FileForm
from .parsing import parse
from .responses import CutShort

RAW_TYPES = ("application/octet-stream", "application/pdf", "image/*", "audio/*", "video/*")
"""A body of such a type is itself a task's input."""
FORM_TYPE = "multipart/form-data"
BULKY = (
    *("input", "inputs", "prompt", "messages"),
    *("stop", "cache_salt", "logit_bias", "regex", "response_format", "chat_template_kwargs"),
    *("instructions", "text", "metadata", "tools", "tool_choice"),
)
"""The fields of a parsed body that may be large, and that `Upload.release` therefore deletes."""


class Allowance:
    """The limits that all bodies in flight share: their bytes, and how many are parsed at once.

    Bytes are counted as they arrive. So a caller cannot use up the allowance just by declaring a
    length.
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
    loop, size, has_more = asyncio.get_running_loop(), 0, True
    end_at = loop.time() + limits.UPLOAD_S
    while has_more:
        try:
            async with asyncio.timeout_at(min(end_at, loop.time() + limits.UPLOAD_PAUSE_S)):
                message = await request.receive()
        except TimeoutError:
            reason = (
                f"the body stopped at {size} bytes; it may pause for "
                f"{limits.UPLOAD_PAUSE_S:g} s and take {limits.UPLOAD_S:g} s in all. Send it again"
            )
            raise ApiError(408, "slow_upload", reason, headers={"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise CutShort
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        size += len(chunk)
        yield chunk


class Upload(Request):
    """A request with a body. Its bytes count against the `Allowance` until `release`."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, receive)
        self.media_type = header(scope, b"content-type").partition(";")[0].strip().lower()
        self.on_end: Callable[[], Awaitable[None]] | None = None
        """It is awaited once the answer has been sent, has failed, or has lost its caller."""
        self._allowance: Allowance = self.app.state.allowance
        self._text = bytearray()
        self._taken = 0
        self._held: list[Callable[[], object]] = []
        """What to call on release."""

    @property
    def is_raw(self) -> bool:
        kind = self.media_type
        return kind in RAW_TYPES or f"{kind.partition('/')[0]}/*" in RAW_TYPES

    async def body(self) -> bytearray:  # type: ignore[override]  # It can be emptied, unlike bytes.
        if HAS_ARRIVED in self.scope.get("state", ()):
            self._add((await self.receive()).get("body", b""))
        else:
            async for chunk in timed_chunks(self):
                self._add(chunk)
        return self._text

    def _add(self, chunk: bytes) -> None:
        size = len(self._text) + len(chunk)
        self._allowance.take(len(chunk), size <= limits.SMALL_BODY_BYTES)
        self._taken = size
        self._text += chunk

    async def fields(self, free_form: str | None = None) -> Any:
        """The body's JSON. `free_form` names the field that may hold any number of values."""
        if not await self.body():
            raise ApiError(400, "invalid_request", "the body: Field required")
        try:
            if len(self._text) <= limits.SMALL_BODY_BYTES:
                fields = json.loads(self._text)
            else:
                await self._take_turn()
                fields = await asyncio.to_thread(parse, self._text, free_form)
        except RecursionError:
            message = f"the body is nested too deep; an input may have {MAX_DEPTH} levels"
            raise ApiError(400, "bad_request", message) from None
        except json.JSONDecodeError as error:
            message = f"the body is not JSON: {error.msg} at character {error.pos}"
            raise ApiError(400, "invalid_json", message) from None
        except ValueError as error:  # It is no text, or has a number of thousands of digits.
            raise ApiError(400, "bad_request", f"the body cannot be parsed: {error}") from None
        self._text.clear()
        if isinstance(fields, dict):
            self._held.append(fields.clear)
            self.scope["tier_priority"] = tier_priority(fields.get("service_tier"))
        return fields

    async def raw(self) -> bytearray:
        """The whole body, unparsed. It is emptied on release."""
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            message = f"send the file as it is, not with Content-Encoding: {shorten(encoding)}"
            raise ApiError(415, "unsupported_encoding", message)
        if len(await self.body()) > limits.SMALL_BODY_BYTES:
            await self._take_turn()
        self._held.append(self._text.clear)
        return self._text

    async def file_and_fields(self) -> tuple[bytearray, dict[str, str]]:
        """A form's file, which is emptied on release, and its other fields."""
        form, body = FileForm(self.headers["content-type"]), await self.raw()
        self._held.append(form.unsent.clear)
        for start in range(0, len(body), limits.SMALL_BODY_BYTES):
            form.write(bytes(body[start : start + limits.SMALL_BODY_BYTES]))
            await asyncio.sleep(0)  # Other requests go on meanwhile.
        body.clear()
        return form.unsent, form.fields()

    async def _take_turn(self) -> None:
        await self._allowance.turns.acquire()
        self._held.append(self._allowance.turns.release)

    def release(self, body: BaseModel | None = None) -> None:
        """Free the body once Redis has its tasks, since the wait for their results may be long."""
        for name in BULKY if body else ():
            vars(body).pop(name, None)
        while self._held:
            self._held.pop()()
        self._allowance.give_back(self._taken)
        self._taken = 0
