"""Parts a model's reasoning from its answer, token by token, as the reply is written.

transformers' own response parser needs a template that most checkpoints lack, and does not tell at
which token the answer begins, which stop strings, grammars and logprobs all need to know.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..text import TextDecoder

_KNOWN_TAGS = (
    ("<think>", "</think>"),  # Qwen3, DeepSeek-R1, SmolLM3, GLM and most others.
    ("[THINK]", "[/THINK]"),  # Mistral.
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4.
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
_MAX_HELD_TOKENS = 32
"""A reply that has not opened its reasoning within so many tokens of space has none."""
_MAX_PROBED_TOKENS = 8


class Tags(NamedTuple):
    """What a model writes before and after its reasoning."""

    open: str
    close: str
    open_tokens: list[int]


def find_tags(tokenizer: Any, template: str, reply: str = "") -> Tags | None:
    """The tags that the tokeniser declares, or else known ones that the model shows.

    They show at the start of its `reply`, in its chat template, or among its added tokens.
    """
    added = tokenizer.get_added_vocab()
    written = [pair for pair in _KNOWN_TAGS if reply.startswith(pair[0])]
    known = [pair for pair in _KNOWN_TAGS if any(one in template or one in added for one in pair)]
    for opening, closing in _declared_tags(tokenizer) + written + known:
        return Tags(opening, closing, tokenizer.encode(opening, add_special_tokens=False))
    return None


def start_of_reply(
    tokenizer: Any, prompt: list[int], next_token: Callable[[list[int]], int]
) -> str:
    """Enough of the model's reply to tell whether it begins with an opening tag."""
    openings = [opening for opening, _ in (*_declared_tags(tokenizer), *_KNOWN_TAGS)]
    reply: list[int] = []
    for _ in range(_MAX_PROBED_TOKENS):
        reply.append(next_token(prompt + reply))
        text: str = tokenizer.decode(reply).lstrip()
        if text in openings or not any(opening.startswith(text) for opening in openings):
            break
    return text


def _declared_tags(tokenizer: Any) -> list[tuple[str, str]]:
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    return [
        (field["open"].strip(), field["close"].strip())
        for name in ("reasoning_content", "thinking")
        if isinstance((field := fields.get(name, {})).get("open"), str)
        and isinstance(field.get("close"), str)
    ]


class Reasoning:
    """Takes the tokens of a reply, keeps its reasoning, and gives the rest to `answer`.

    `opened` says that the prompt ends inside the tags. Otherwise a reply has reasoning only if
    it begins with the opening tag. If it is `constrained`, a grammar holds the answer alone.
    """

    def __init__(
        self,
        tokenizer: Any,
        tags: Tags,
        opened: bool,
        answer: TextDecoder,
        constrained: bool,
    ) -> None:
        self.tokens = 0
        """How many tokens came before the answer, the tags and the space around them included."""
        self._tags = tags
        self._opened = opened
        self._answer = answer
        self._constrained = constrained
        # Some models' tags are special tokens.
        self._decoder = TextDecoder(tokenizer, [], (tags.close,), keep_special_tokens=True)
        self._held: list[int] | None = []
        """The first tokens, for as long as they may be the opening tag."""
        self._tag_end = 0
        self._inside = False

    @property
    def text(self) -> str:
        """The reasoning so far. Like the answer, it only grows."""
        return self._decoder.settled[self._tag_end :].strip()

    @property
    def answering(self) -> bool:
        return self._held is None and not self._inside

    def allowed(self, first: bytes, ends: Collection[int]) -> bytes:
        """Which tokens may come next before an answer that must start with one of `first`.

        Both are masks as `Constraint.allowed` makes them. The reply may not end before its answer.
        """
        if self._inside or self._opened:
            bits = bytearray(b"\xff" * len(first))
            for end in ends:
                if end < 8 * len(bits):
                    bits[end // 8] &= ~(1 << end % 8)
        else:
            bits = bytearray(len(first) if self._held else first)
            token = self._tags.open_tokens[len(self._held or ())]
            bits[token // 8] |= 1 << token % 8
        return bytes(bits)

    def push(self, token: int) -> bool:
        """Take the next token, and say whether it is past the reasoning and its tags."""
        if self._held is not None:
            self._hold(self._held, token)
            return self.answering and not self.tokens
        was_inside = self._inside
        self._route(token)
        return not was_inside

    def finish(self) -> None:
        if self._held:
            self._release(self._held, inside=self._opened or self._constrained)
        self._decoder.finish()

    def _hold(self, held: list[int], token: int) -> None:
        held.append(token)
        tag, text = self._tags, self._decoder.decode(held)
        if self._constrained and not self._opened:  # `allowed` spells the tag out, once begun.
            may_open = held == tag.open_tokens[: len(held)]
            opens = held == tag.open_tokens
        else:
            may_open = tag.open.startswith(text.lstrip()) and len(held) < _MAX_HELD_TOKENS
            opens = text.lstrip().startswith(tag.open)
        if opens:
            self._tag_end = text.find(tag.open) + len(tag.open)
        if opens or not may_open:
            self._release(held, inside=opens or self._opened)

    def _release(self, held: list[int], inside: bool) -> None:
        self._held, self._inside = None, inside
        for token in held:
            if not self._answer.stopped:
                self._route(token)

    def _route(self, token: int) -> None:
        if self._inside:
            self.tokens += 1
            self._decoder.push(token)
            self._inside = not self._decoder.stopped
            if not (self._inside or self._constrained):
                self._answer.start_after_tag(token, self._decoder.after_stop)
        else:
            self._answer.push(token)
            if self._answer.is_blank:
                self.tokens += 1
