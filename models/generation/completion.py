"""One task's output so far: its tokens, its text, and how much of each has been published.

The text follows from the tokens alone, so the states of the published chunks rebuild it anywhere.
"""

import zlib
from collections import Counter
from typing import Literal

import msgspec
from llguidance import LLMatcher
from torch import Tensor

from ...base.engine import Chunk, EngineTask
from ...base.records import Failure
from ...base.values import codec
from ...base.values.answers import json_failure
from .chat.reasoning import Reasoning
from .checkpoint import Checkpoint
from .logprobs import Scores, describe
from .request import Request, invalid_input
from .structured.constraint import Constraint
from .text import TextDecoder
from .tools.calls import Json, ToolCalls


class _State(msgspec.Struct, array_like=True, omit_defaults=True):
    """What is stored with each chunk, so that another instance can resume the stream."""

    tokens: list[int]
    """The tokens that were generated since the chunk before."""
    checksum: int
    """A checksum of all the published text, which shows if another tokeniser wrote the stream."""
    model_version: str
    scores: list[Scores]
    """The scores of `tokens`, if the request asks for logprobs."""
    call_ids: tuple[str, ...] = ()
    """The ids of all the calls so far, which are random."""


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
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.failure: Failure | None = None
        self.started = False
        """Whether any of its tokens has been computed, after which it no longer expires."""
        self.cached_tokens = 0
        self._checkpoint = checkpoint
        self._model_version = model_version
        # A reply is a text of its own, whereas other output continues its prompt. A text of its
        # own may lose its first space, which a grammar would have counted.
        before = [] if request.chat and not grammar else request.prompt
        self._calls = None
        if request.new_call_reader:
            self._calls = ToolCalls(request.new_call_reader(request.stop))
            # The tags of a call may be special tokens, and no stop string ends a call.
            self._decoder = TextDecoder(checkpoint.tokenizer, before, (), keep_special_tokens=True)
        else:
            self._decoder = TextDecoder(checkpoint.tokenizer, before, request.stop)
        self._reasoning = None
        if request.tags:
            self._reasoning = Reasoning(
                checkpoint.tokenizer, request.tags, request.opened, self._decoder, bool(grammar)
            )
        self._first_allowed = b""
        self._published_tokens = self._published_characters = self._published_reasoning = 0
        self._checksum = 0

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.failure is not None

    @property
    def text(self) -> str:
        return self._calls.reader.text if self._calls else self._decoder.settled

    @property
    def reasoning(self) -> str:
        return self._reasoning.text if self._reasoning else ""

    @property
    def characters(self) -> int:
        """The length of the reasoning and the answer, calls included."""
        return len(self.reasoning) + len(self._decoder.settled)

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
        calls = self._calls.whole() if self._calls else []
        return self._fields(self.text, self.reasoning, calls, 0) | {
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
        if self._calls:
            self._calls.reader.read(self._decoder.settled)
        if at_end or self._is_stopped or len(self.output) == self.request.max_tokens:
            self._finish(at_end)

    @property
    def _is_stopped(self) -> bool:
        return (self._calls.reader if self._calls else self._decoder).stopped

    def _finish(self, at_end: bool) -> None:
        if self._reasoning:
            self._reasoning.finish()
        self._decoder.finish()
        if self._calls:
            self._calls.reader.read(self._decoder.settled)
            self._calls.reader.finish(is_cut=not at_end)
        if not (at_end or self._is_stopped):
            self.finish_reason = "length"
        else:
            self.finish_reason = (
                "tool_calls" if self._calls and self._calls.reader.calls else "stop"
            )
        if self.request.require_json:
            self.failure = json_failure(self.text, self.finish_reason)

    def take_chunk(self) -> Chunk | None:
        """What has settled since the last chunk, if anything."""
        reasoning, text, calls = self._unpublished()
        if not (reasoning or text or calls):
            return None
        start = self._published_tokens
        self._mark_published()
        ids = tuple(self._calls.ids) if self._calls else ()
        state = _State(
            self.output[start:], self._published_sum, self._model_version, self.scores[start:], ids
        )
        has_parts = self.request.logprobs is not None or self.request.stream_reasoning
        data = self._fields(text, reasoning, calls, start) if has_parts or self._calls else text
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
        if self._calls:
            self._calls.ids = list(states[-1].call_ids)
        for token in (token for state in states for token in state.tokens):
            if self.ended or not 0 <= token < self._checkpoint.vocabulary:
                return False
            self.push(token)
        self.scores = [scores for state in states for scores in state.scores]
        self._mark_published()
        self.started = True
        return self.failure is None and self._published_sum == states[-1].checksum

    @property
    def _published_sum(self) -> int:
        """Calls are summed apart, so that the sum does not depend on where chunks were cut."""
        return self._checksum ^ (self._calls.checksum if self._calls else 0)

    def _fields(
        self, text: str, reasoning: str, calls: list[Json], start: int
    ) -> dict[str, object]:
        """An output or a chunk. Its logprobs are those of the answer's tokens from `start` on."""
        fields: dict[str, object] = {"text": text}
        if reasoning:
            fields["reasoning"] = reasoning
        if calls:
            fields["tool_calls"] = calls
        token_bytes, ends = self._checkpoint.token_bytes, self._checkpoint.ends
        if self.request.logprobs is not None and token_bytes is not None:
            start = max(start, self._reasoning.tokens if self._reasoning else 0)
            told = (scores for scores in self.scores[start:] if scores.tokens[0] not in ends)
            fields["logprobs"] = [describe(scores, token_bytes) for scores in told]
        return fields

    def _unpublished(self) -> tuple[str, str, list[Json]]:
        """The reasoning, the text and the pieces of calls that the stream has yet to carry."""
        reasoning = self.reasoning if self.request.stream_reasoning else ""
        return (
            reasoning[self._published_reasoning :],
            self.text[self._published_characters :],
            self._calls.unpublished() if self._calls else [],
        )

    def _mark_published(self) -> None:
        reasoning, text, _ = self._unpublished()
        self._checksum = zlib.crc32((reasoning + text).encode(), self._checksum)
        if self._calls:
            self._calls.mark_published()
        self._published_tokens = len(self.output)
        self._published_reasoning += len(reasoning)
        self._published_characters += len(text)
