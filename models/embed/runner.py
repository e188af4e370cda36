"""Tokenises and runs the texts of `embed` and the pairs of `rerank`, and cuts none in silence.

A text is tokenised once, with the library's truncation. Only one that then fills the model's limit
may have been cut, so only such a text is measured, and its handler decides what runs in its place.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...base.engine import Failing
from ...base.errors import first_line
from ...base.records import Failure
from ..cuda import speed_ups
from ..cuda.graphs import check_cuda_graphs
from ..lengths import TextTooLong
from ..options import check_count
from ..precision import Overflow, check_dtype
from .calls import Model, Text, count_tokens
from .clipping import Clipper
from .limits import find_limit
from .parts import MAX_CHARS_PER_TOKEN, cut
from .probe import choose_encoder, default_pass_tokens
from .prompts import Prompt

MAX_CUT_CHARS, MAX_PARTS = 2**22, 2**14
"""The longest text that is cut into parts, and the most parts that it may come to."""
_SLICE_PIECES, _GPU_SLICE_CHARS, _CPU_SLICE_CHARS = 1024, 2**20, 2**16
"""So much is tokenised and run as one step, which bounds its memory and its time."""
_AHEAD_TOKENS = 2**18
_BLOCK_CHARS = 2**16
"""A text of up to this size is quick to tokenise whole."""
_MAX_MEASURED_CHARS = 2**20
_SPARE_TOKENS = 128
"""A head may have a few more tokens than its whole text, since a word is broken at its end."""
_MIN_ROOM = 1 / 4
"""The share of the limit that a prompt or a query must leave, or parts would be scraps."""


class Options(NamedTuple):
    """The options that `embed` and `rerank` share."""

    dtype: str
    pass_tokens: int | None
    cuda_graphs: bool

    @classmethod
    def checked(cls, dtype: str, pass_tokens: int | None, cuda_graphs: bool) -> "Options":
        if pass_tokens is not None:
            check_count("pass_tokens", pass_tokens)
        return cls(check_dtype(dtype), pass_tokens, check_cuda_graphs(cuda_graphs))


class Piece(NamedTuple):
    """What the model reads as one sequence: a text or a part of one, after a prompt or a query."""

    place: int
    """Which of the call's inputs it belongs to."""
    text: str
    prompt: Prompt
    query: str | None = None
    document: int = 0
    """Which of that input's documents it belongs to, if it has a query."""

    @property
    def sequence(self) -> Text:
        return self.text if self.query is None else (self.query, self.text)

    @property
    def chars(self) -> int:
        return len(self.text) + len(self.query or "") + len(self.prompt.text or "")


class Tokenised(NamedTuple):
    """Pieces that have the same prompt, ready to run."""

    pieces: list[Piece]
    passes: list[Any]
    lengths: list[int]


class Length(NamedTuple):
    """The tokens of a sequence, or of only its head if the sequence is far too long."""

    tokens: int
    limit: int
    head_chars: int | None = None

    @property
    def is_over(self) -> bool:
        return self.tokens > self.limit or self.head_chars is not None

    def __str__(self) -> str:
        limit = f"and the model reads at most {self.limit}"
        if self.head_chars is None:
            return f"{self.tokens} tokens, {limit}"
        if self.tokens <= self.limit:
            return f"over {self.head_chars} characters, {limit} tokens"
        return f"{self.tokens} tokens in its first {self.head_chars} characters alone, {limit}"


Fit = Callable[[Piece], list[Piece]]
"""Gives what is to run in place of a piece that may be too long: itself, its parts, or nothing."""


class Runner:
    """A loaded model on its fastest path. One thread may tokenise while another runs passes."""

    def __init__(
        self, model: Model, routes: list[Prompt], probes: Sequence[Text], options: Options
    ) -> None:
        """The first route is the queue's own. `probes` are texts or pairs, as the model takes."""
        self._model = model
        self._encoder, self.chosen = choose_encoder(
            model, routes, probes, options.pass_tokens, options.cuda_graphs, options.dtype
        )
        self._clipper = Clipper(model)
        self._is_on_cpu = not speed_ups.is_accelerator(model.device)
        # A tokeniser keeps its truncation and padding as state, which each call sets.
        self._tokenising = threading.Lock()

        def text_of(words: int) -> Text:
            return "a " * words if isinstance(probes[0], str) else ("a", "a " * words)

        self._limits = {route.task: find_limit(model, route, text_of) for route in routes}
        self._own_limit = self._limits[routes[0].task]
        for route in routes:
            self._probe(text_of(min(self.limit(route), default_pass_tokens(model))), route)

    def limit(self, prompt: Prompt) -> int:
        return self._limits.get(prompt.task, self._own_limit)

    def tokenise(self, pieces: Iterable[Piece], fit: Fit) -> Iterator[Tokenised]:
        """The pieces in order, a slice at a time. Neighbours with one prompt share passes.

        A batch of ordinary size is tokenised in this call, and the rest of a huge one on demand.
        """
        slices = (one for some in self._slices(pieces) for one in self._fitted(some, fit))
        ahead, tokens = [], 0
        while tokens < _AHEAD_TOKENS and (tokenised := next(slices, None)):
            ahead.append(tokenised)
            tokens += sum(tokenised.lengths)
        return chain(ahead, slices)

    def run(self, tokenised: Tokenised) -> NDArray[np.float32]:
        """A row for each piece: its vector, or its score before the activation."""
        with torch.inference_mode():
            return self._encoder.encode(tokenised.passes).float().cpu().numpy()

    def measure(self, piece: Piece, exactly: bool = False) -> Length:
        """It stops at a head that is far too long. With `exactly`, it tries harder not to."""
        return self._measure(piece.text, lambda head: piece._replace(text=head), exactly)

    def measure_without_text(self, piece: Piece) -> Length:
        """The tokens that the prompt, the query and the model's special tokens take."""
        bare = piece._replace(text="")
        if bare.query is not None:
            return self._measure(bare.query, lambda head: bare._replace(query=head), True)
        text, task = bare.prompt
        return self._measure(text or "", lambda head: Piece(0, "", Prompt(head, task)), True)

    def parts(self, piece: Piece, as_windows: bool = False) -> list[slice]:
        """Ranges of the text that each fit the model. Windows overlap, and are small.

        A reranker is trained on short passages, and all but overlooks an answer that comes late in
        a long one. So a window has only the room that every query leaves.
        """
        taken = self.measure_without_text(piece)
        room, least = taken.limit - taken.tokens, math.ceil(taken.limit * _MIN_ROOM)
        if taken.is_over or room < least:
            before, text = ("prompt", "text") if piece.query is None else ("query", "document")
            raise TextTooLong(
                f"the {before} has {taken}, which leaves too little room for the {text}; "
                f"shorten the {before} to {taken.limit - least} tokens"
            )

        def count(text: str) -> int:
            return self._count(piece._replace(text=text)) - taken.tokens

        spans = cut(piece.text, count, least if as_windows else room, overlap=as_windows)
        whole = list(islice(spans, MAX_PARTS + 1)) if len(piece.text) <= MAX_CUT_CHARS else []
        if not 0 < len(whole) <= MAX_PARTS:
            raise TextTooLong(
                f"a text of {len(piece.text)} characters is too long to read in parts, where the "
                f"limits are {MAX_CUT_CHARS} characters and {MAX_PARTS} parts; divide it first"
            )
        # A part that is only space says nothing, yet its vector or score could beat a real one.
        return [span for span in whole if not piece.text[span].isspace()] or whole[:1]

    def clip(self, text: str) -> str:
        """A head of the text that the library truncates to the same tokens, but sooner."""
        with self._tokenising:
            return self._clipper(text)

    def head(self, text: str, tokens: int) -> str:
        """The text's first so many tokens. It is read a block at a time, to bound the memory."""
        start = len(text) if len(text.encode()) <= tokens else 0  # A token has at least a byte.
        while start < min(len(text), MAX_CUT_CHARS + 1):
            block = text[start : start + min(tokens * MAX_CHARS_PER_TOKEN + 1024, _BLOCK_CHARS)]
            if start + len(block) < len(text):
                block = block.rpartition(" ")[0] or block
            with self._tokenising:
                spans = self._model.tokenizer(
                    block, add_special_tokens=False, return_offsets_mapping=True, verbose=False
                )["offset_mapping"]
            if len(spans) > tokens:
                return text[: start + (spans[tokens - 1][1] if tokens else 0)]
            start, tokens = start + len(block), tokens - len(spans)
        return text

    def overflow(self) -> Failing:
        """The output for a task that had a row with NaN or infinity in it."""
        dtype = self.chosen["dtype"]
        fix = "; set dtype to bfloat16 or float32" if dtype == "float16" else ""
        return Failing(Failure.of(Overflow(f"the model overflows in {dtype} on this input{fix}")))

    def _slices(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        """The pieces in order, as many at a time as may be tokenised together."""
        max_chars = _CPU_SLICE_CHARS if self._is_on_cpu else _GPU_SLICE_CHARS
        for _, group in groupby(pieces, lambda piece: piece.prompt):
            some: list[Piece] = []
            chars = 0
            for piece in group:
                some.append(piece)
                chars += piece.chars
                if len(some) == _SLICE_PIECES or chars >= max_chars:
                    yield some
                    some, chars = [], 0
            if some:
                yield some

    def _fitted(self, pieces: list[Piece], fit: Fit) -> Iterator[Tokenised]:
        limit = self.limit(pieces[0].prompt)
        likely = self._tokenise([one for one in pieces if one.chars <= limit * MAX_CHARS_PER_TOKEN])
        if len(likely.pieces) < len(pieces) or max(likely.lengths) >= limit:
            lengths = dict(zip(likely.pieces, likely.lengths, strict=True))
            fitted = ([one] if lengths.get(one, limit) < limit else fit(one) for one in pieces)
            if (pieces := list(chain.from_iterable(fitted))) != likely.pieces:
                return map(self._tokenise, self._slices(pieces))
        return iter([likely] if pieces else [])

    def _tokenise(self, pieces: list[Piece]) -> Tokenised:
        if not pieces:
            return Tokenised([], [], [])
        with self._tokenising:
            sequences = [piece.sequence for piece in pieces]
            return Tokenised(pieces, *self._encoder.tokenise(sequences, pieces[0].prompt))

    def _measure(self, text: str, with_head: Callable[[str], Piece], exactly: bool) -> Length:
        limit = self.limit(with_head("").prompt)
        first = size = max(limit * MAX_CHARS_PER_TOKEN, _BLOCK_CHARS if exactly else 0)
        while size < len(text):
            tokens = self._count(with_head(text[:size]))
            if tokens > limit + _SPARE_TOKENS or size >= max(first, _MAX_MEASURED_CHARS):
                return Length(tokens, limit, size)
            size *= 4
        return Length(self._count(with_head(text)), limit)

    def _count(self, piece: Piece) -> int:
        with self._tokenising:
            return count_tokens(self._model, piece.sequence, piece.prompt)

    def _probe(self, text: Text, route: Prompt) -> None:
        """A limit that is too high must stop the load. On a GPU it would crash each instance."""
        passes: list[Any]
        passes, [length] = self._encoder.tokenise([text], route)
        try:
            self.run(Tokenised([], passes, []))
        except Exception as error:
            raise ValueError(
                f"the model fails on a text of {length} tokens, which its configuration allows; "
                f"lower the limit there, such as max_seq_length ({first_line(error)})"
            ) from error
