"""One task's output so far: its tokens, its text, and how much of each has been published.

The text follows from the tokens alone, so the states of the published chunks rebuild it anywhere.
"""

import zlib
from collections import Counter
from typing import Literal

import msgspec
from llguidance import LLMatcher
from torch import Tensor

from ...base import codec
from ...base.engine import Chunk, EngineTask
from ...base.records import Failure
from .chat.reasoning import Reasoning
from .checkpoint import Checkpoint
from .logprobs import Scores, describe
from .request import Request, invalid_input
from .structured.constraint import Constraint
from .text import TextDecoder


class _State(msgspec.Struct, array_like=True):
    """What is stored with each chunk, so that another instance can resume the stream."""

    tokens: list[int]
    """The tokens that were generated since the chunk before."""
    checksum: int
    """A checksum of all the published text, which shows if another tokeniser wrote the stream."""
    model_version: str
    scores: list[Scores]
    """The scores of `tokens`, if the request asks for logprobs."""


class Completion:
    """A task that is being generated, from its admission to its last token."""

    def __init__(
        self,
        task: EngineTask,
        request: Request,
        checkpoint: Checkpoint,
        model_version: str = "",
        grammar: LLMatcher | None = None,
    ) -> None:
        self.task = task
        self.request = request
        self.output: list[int] = []
        self.seen = set(request.prompt)
        """The tokens of the prompt and of the output."""
        self.counts: Counter[int] = Counter()
        """How often each token is in the output."""
        self.constraint = Constraint(grammar) if grammar else None
        self.scores: list[Scores] = []
        """The scores of each token in the output, if the request asks for logprobs."""
        self.model_logits: Tensor | None = None
        """The unchanged logits for the next token, kept until its scores are taken."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self.failure: Failure | None = None
        self.started = False
        """Whether any of its tokens has been computed, after which it no longer expires."""
        self.cached_tokens = 0
        self._checkpoint = checkpoint
        self._model_version = model_version
        # A reply is a text of its own, whereas other output continues its prompt. A text of its
        # own may lose its first space, which a grammar would have counted.
        before = [] if request.chat and not grammar else request.prompt
        self._decoder = TextDecoder(checkpoint.tokenizer, before, request.stop)
        self._reasoning = None
        if request.marks:
            self._reasoning = Reasoning(
                checkpoint.tokenizer, request.marks, request.opened, self._decoder, bool(grammar)
            )
        self._first_allowed = b""
        self._published_tokens = self._published_characters = self._published_reasoning = 0
        self._checksum = 0

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.failure is not None

    @property
    def text(self) -> str:
        return self._decoder.settled

    @property
    def reasoning(self) -> str:
        return self._reasoning.text if self._reasoning else ""

    @property
    def usage(self) -> dict[str, int]:
        usage = {
            "prompt_tokens": len(self.request.prompt),
            "cached_tokens": self.cached_tokens,
            "output_tokens": len(self.output),
        }
        if self._reasoning and self._reasoning.tokens:
            usage["reasoning_tokens"] = self._reasoning.tokens
        return usage

    def result(self) -> dict[str, object]:
        """The task's output."""
        return self._fields(self.text, self.reasoning, 0) | {
            "finish_reason": self.finish_reason,
            **self.usage,
        }

    def allowed(self) -> bytes | None:
        """The mask of the tokens that the grammar allows next, if the request has one."""
        if self.constraint is None:
            return None
        if self._reasoning is None or self._reasoning.answering:
            return self.constraint.allowed()
        self._first_allowed = self._first_allowed or self.constraint.allowed()
        return self._reasoning.allowed(self._first_allowed, self._checkpoint.ends)

    def push(self, token: int) -> None:
        self.output.append(token)
        self.seen.add(token)
        self.counts[token] += 1
        at_end, is_answer = token in self._checkpoint.ends, True
        if not at_end and self._reasoning:
            is_answer = self._reasoning.push(token)
        elif not at_end:
            self._decoder.push(token)
        if self.constraint and is_answer:
            try:
                self.constraint.push(token)
            except ValueError as error:
                self.failure = invalid_input(error)
                return
            at_end |= self.constraint.complete
        at_end |= self._decoder.stopped
        if at_end or len(self.output) == self.request.max_tokens:
            if self._reasoning:
                self._reasoning.finish()
            self._decoder.finish()
            self.finish_reason = "stop" if at_end or self._decoder.stopped else "length"

    def take_chunk(self) -> Chunk | None:
        """What has settled since the last chunk, if anything."""
        reasoning, text = self._unpublished()
        if not (reasoning or text):
            return None
        start = self._published_tokens
        self._mark_published()
        state = _State(
            self.output[start:], self._checksum, self._model_version, self.scores[start:]
        )
        is_plain = self.request.logprobs is None and not self.request.stream_reasoning
        data = text if is_plain else self._fields(text, reasoning, start)
        return Chunk(
            self.task.key, codec.encode(data, self.task.codec), msgspec.msgpack.encode(state)
        )

    def resume(self) -> bool:
        """Catch up with the task's published chunks. False, and unusable, if they are not ours."""
        try:
            states = [msgspec.msgpack.decode(state, type=_State) for state in self.task.resume]
        except msgspec.DecodeError:
            return False
        if states[-1].model_version != self._model_version:
            return False
        for token in (token for state in states for token in state.tokens):
            if self.ended or not 0 <= token < self._checkpoint.vocabulary:
                return False
            self.push(token)
        self.scores = [scores for state in states for scores in state.scores]
        self._mark_published()
        self.started = True
        return self.failure is None and self._checksum == states[-1].checksum

    def _fields(self, text: str, reasoning: str, start: int) -> dict[str, object]:
        """An output or a chunk. Its logprobs are those of the answer's tokens from `start` on."""
        fields: dict[str, object] = {"text": text}
        if reasoning:
            fields["reasoning"] = reasoning
        token_bytes, ends = self._checkpoint.token_bytes, self._checkpoint.ends
        if self.request.logprobs is not None and token_bytes is not None:
            start = max(start, self._reasoning.tokens if self._reasoning else 0)
            told = (scores for scores in self.scores[start:] if scores.tokens[0] not in ends)
            fields["logprobs"] = [describe(scores, token_bytes) for scores in told]
        return fields

    def _unpublished(self) -> tuple[str, str]:
        """The reasoning and the text that the stream has yet to carry."""
        reasoning = self.reasoning if self.request.stream_reasoning else ""
        return reasoning[self._published_reasoning :], self.text[self._published_characters :]

    def _mark_published(self) -> None:
        reasoning, text = self._unpublished()
        self._checksum = zlib.crc32((reasoning + text).encode(), self._checksum)
        self._published_tokens = len(self.output)
        self._published_reasoning += len(reasoning)
        self._published_characters += len(text)
