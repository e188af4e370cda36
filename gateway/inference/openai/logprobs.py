"""From the `logprobs` of a `generate` output or chunk to OpenAI's two shapes for them."""

import codecs
from typing import Annotated, Any

import msgspec


class _Token(msgspec.Struct):
    """A token with its log probability."""

    token: str
    logprob: float
    bytes: list[Annotated[int, msgspec.Meta(ge=0, le=255)]]


class _Entry(_Token):
    """A token of the output, with the likeliest tokens at its position."""

    top_logprobs: list[_Token]


class Logprobs:
    """Shapes the logprobs of one choice, all at once or a piece at a time."""

    def __init__(self, chat: bool) -> None:
        self._chat = chat
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def shape(self, logprobs: object) -> dict[str, Any]:
        """Raises msgspec.ValidationError for anything but `generate`'s list."""
        entries = msgspec.convert(logprobs, list[_Entry])
        if self._chat:
            return {"content": entries, "refusal": None}
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(bytes(entry.bytes)))
        return {
            "tokens": [_name(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {_name(one): one.logprob for one in (*entry.top_logprobs, entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _name(token: _Token) -> str:
    """Parts of characters all decode to the same text, so they are spelled out as OpenAI does."""
    try:
        bytes(token.bytes).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
    return token.token
