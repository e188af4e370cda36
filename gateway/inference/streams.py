"""A streamed answer as server-sent events, in the form that each API has for them."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ...base.errors import JitneyError
from ...base.values import codec
from ..errors import AnthropicError, ApiError, explain
from ..http.responses import COMMENT, event
from .openai.answers import Json

_NAME = re.compile(r"[\w.]{1,100}", re.ASCII)


class ChatEvents:
    """The events of chats and completions have no names, and a last one marks the end."""

    end = event(b"[DONE]")

    def piece(self, piece: Json) -> bytes:
        return event(codec.encode(piece, "json"))

    def error(self, error: ApiError) -> bytes:
        return event(error.body())

    async def write(
        self, first: "asyncio.Task[Json | None]", rest: AsyncGenerator[Json, None]
    ) -> AsyncGenerator[bytes, None]:
        """`first` is taking the first piece from `rest`, and may be far from done."""
        async with aclosing(rest):
            try:
                if not first.done():
                    yield COMMENT
                if (piece := await first) is not None:
                    yield self.piece(piece)
                async for piece in rest:
                    yield self.piece(piece)
            except (JitneyError, ApiError) as error:
                yield self.error(explain(error))
            else:
                yield self.end
            finally:
                first.cancel()
                await asyncio.wait([first])  # A generator cannot be closed while it runs.


class NamedEvents(ChatEvents):
    """Each is named after its type."""

    end = b""

    def piece(self, piece: Json) -> bytes:
        name = piece.get("type")  # A proxy's server may have put anything there.
        is_name = isinstance(name, str) and _NAME.fullmatch(name)
        return event(codec.encode(piece, "json"), str(name) if is_name else "")


class AnthropicEvents(NamedEvents):
    """The events of Anthropic's messages."""

    def error(self, error: ApiError) -> bytes:
        return event(AnthropicError(error).body(), "error")


class ResponseEvents(NamedEvents):
    """The events of the Responses API, which are numbered."""

    def __init__(self) -> None:
        self._count = 0

    def piece(self, piece: Json) -> bytes:
        self._count += 1
        return super().piece(piece)

    def error(self, error: ApiError) -> bytes:
        """The API's own event has its fields at the top. OpenAI's client raises on `error`."""
        fields = error.fault() | {"type": "error", "sequence_number": self._count}
        return event(json.dumps(fields | {"error": error.fault()}).encode(), "error")
