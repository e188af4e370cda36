"""Turns tokens into text as they come. What is settled is never taken back.

Settled text holds no part of a character, and nothing that may yet turn out to be a stop string.
"""

from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT = 8


class TextDecoder:
    """Decodes the tokens that follow `prompt`, up to the first of the strings in `stops`."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        stops: tuple[str, ...],
        keep_special_tokens: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._keep_special_tokens = keep_special_tokens
        self._stops = stops
        # Some tokenisers drop the space at the start of a text, so new tokens are always
        # decoded behind some old ones.
        self._context = self._tail_of(prompt)
        self._pending: list[int] = []
        self._held = ""
        self.settled = ""
        self.stopped = False
        self.after_stop = ""
        """What the last token had after the stop string."""
        self._skips_line_breaks = False

    @property
    def is_blank(self) -> bool:
        """Whether all that has come since `start_after_tag` is line breaks."""
        return self._skips_line_breaks and not self._pending

    def start_after_tag(self, token: int, text: str) -> None:
        """Start with `text`, which is the end of `token`, and drop line breaks at the start."""
        self._skips_line_breaks = True
        self._context = [token] if text else []
        self._settle(text)

    def push(self, token: int) -> None:
        self._pending.append(token)
        text = self._pending_text()
        if text and not text.endswith(_INCOMPLETE):
            self._context, self._pending = self._pending, []
            self._settle(text)
        elif self._first_stop(self._held + self._kept(text).rstrip(_INCOMPLETE)) is not None:
            self._settle(text)

    def write(self, text: str) -> None:
        """Take text that has been decoded elsewhere."""
        self._settle(text)

    def finish(self) -> None:
        """No token follows, so what was held back is text after all."""
        if not self.stopped:
            self._settle(self._pending_text())
            self.settled += self._held

    def _settle(self, new: str) -> None:
        if new := self._kept(new):
            self._skips_line_breaks = False
        text = self._held + new
        cut = self._first_stop(text)
        if cut is not None:
            stop = next(stop for stop in self._stops if text.startswith(stop, cut))
            self.settled += text[:cut]
            self.after_stop = text[cut + len(stop) :]
            self._held, self.stopped = "", True
            return
        cut = 0
        while cut < len(text) and not any(stop.startswith(text[cut:]) for stop in self._stops):
            cut += 1
        self.settled += text[:cut]
        self._held = text[cut:]

    def _kept(self, new: str) -> str:
        return new.lstrip("\r\n") if self._skips_line_breaks else new

    def _first_stop(self, text: str) -> int | None:
        return min((text.find(stop) for stop in self._stops if stop in text), default=None)

    def _pending_text(self) -> str:
        return self.decode(self._context + self._pending)[len(self.decode(self._context)) :]

    def _tail_of(self, prompt: list[int]) -> list[int]:
        """The fewest last tokens that make whole characters."""
        for count in range(1, _MAX_CONTEXT + 1):
            text = self.decode(prompt[-count:])
            if text and _INCOMPLETE not in text:
                return prompt[-count:]
        return []

    def decode(self, tokens: list[int]) -> str:
        # Cleaning up would remove a space that has already been published.
        text: str = self._tokenizer.decode(
            tokens,
            skip_special_tokens=not self._keep_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text
