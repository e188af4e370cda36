"""The built-in `rerank` handler: a query and documents in, the documents' scores out, best first.

A score equals what sentence-transformers' `CrossEncoder.predict` gives for the pair. A document
that does not fit the model is read in overlapping windows, and has the score of its best one.
"""

from collections.abc import Generator, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from sentence_transformers import CrossEncoder

from ..base.engine import Failing
from ..config.built_ins import BUILT_INS
from .embed.encoding import Batch, Encoding
from .embed.heads import score_in_float32
from .embed.loading import read_model, run_plainly
from .embed.probe import PROBES
from .embed.prompts import Prompt
from .embed.runner import Options, Piece, Runner, Tokenised
from .lengths import TextTooLong
from .loading import load_encoder
from .quiet import quiet_libraries

DEFAULT_MODEL = BUILT_INS["rerank"].default_model

_MAX_DOCUMENTS = 100_000
_MAX_QUERY_CHARS = 2**27
"""The query's length times the number of documents, since each pair has it tokenised anew."""
_PROBES = list(pairwise([PROBES[-1], *PROBES]))


class Request(BaseModel):
    """A task's input."""

    model_config = ConfigDict(extra="forbid")

    query: str
    documents: list[str] = Field(max_length=_MAX_DOCUMENTS, fail_fast=True)
    top_n: PositiveInt | None = None
    return_documents: bool = False
    max_tokens_per_doc: PositiveInt | None = Field(default=None, lt=2**31)
    max_chunks_per_doc: PositiveInt | None = None
    normalize: bool = False
    keep: list[Any] | None = None

    @model_validator(mode="after")
    def _keeps_a_value_for_each_document(self) -> Self:
        if self.keep is not None and len(self.keep) != len(self.documents):
            raise ValueError(
                f"keep has {len(self.keep)} values for {len(self.documents)} documents; "
                "give one for each"
            )
        return self

    @model_validator(mode="after")
    def _query_is_affordable(self) -> Self:
        if (repeated := len(self.query) * len(self.documents)) > _MAX_QUERY_CHARS:
            raise ValueError(
                f"the query, repeated for each document, comes to {repeated} characters; "
                f"the limit is {_MAX_QUERY_CHARS}, so shorten it or send fewer documents"
            )
        return self


class Rerank(Encoding[Batch]):
    """Scores each task's documents against its query with the cross-encoder `model`.

    The pairs of all tasks in a batch share forward passes of at most `pass_tokens` tokens.
    """

    def __init__(
        self,
        device: str = "cpu",
        model: str = DEFAULT_MODEL,
        *,
        dtype: str = "auto",
        pass_tokens: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        options = Options.checked(dtype, pass_tokens, cuda_graphs)
        with quiet_libraries():
            self._model = load_encoder(model, device, options.dtype, partial(_read, model), _probe)
            score_in_float32(self._model)
            self._prompt = _default_prompt(self._model)
            runner = Runner(self._model, [self._prompt], _PROBES, options)
        super().__init__(runner, "rerank_path_chosen", model, device)

    def __call__(self, requests: list[Request]) -> Any:
        """For each request, its ranking or its failure."""
        return self.all_steps(requests)

    def steps(self, inputs: list[Request]) -> Generator[None, None, Any]:
        logits = [np.full(len(request.documents), -np.inf, np.float32) for request in inputs]

        def keep_best(piece: Piece, row: NDArray[np.float32]) -> None:
            best = logits[piece.place]
            best[piece.document] = max(best[piece.document], row[0])

        # It refuses an overflow before the activation could make an infinity look like a score.
        batch = yield from self._encode(inputs, keep_best)
        return [
            batch.refused.get(place) or self._ranking(request, logits[place])
            for place, request in enumerate(inputs)
        ]

    def prepare(self, inputs: list[Request]) -> tuple[Batch, Iterator[Tokenised]]:
        batch = Batch(inputs)
        return batch, self._runner.tokenise(self._pairs(batch), partial(self._windows, batch))

    def _pairs(self, batch: Batch) -> Iterator[Piece]:
        for place, request in enumerate(batch.inputs):
            max_tokens = self._max_tokens(request)
            for index, document in enumerate(request.documents):
                if place in batch.refused:
                    break
                head = self._runner.head(document, max_tokens) if max_tokens else document
                yield Piece(place, head, self._prompt, request.query, index)

    def _max_tokens(self, request: Request) -> int | None:
        """How much of each document counts. A chunk is what fits beside the query."""
        if request.max_chunks_per_doc is None:
            return request.max_tokens_per_doc
        taken = self._runner.measure_without_text(Piece(0, "", self._prompt, request.query))
        in_chunks = request.max_chunks_per_doc * max(taken.limit - taken.tokens, 1)
        return min(in_chunks, request.max_tokens_per_doc or in_chunks)

    def _windows(self, batch: Batch, pair: Piece) -> list[Piece]:
        """What runs in place of a pair that may be too long."""
        place, index = pair.place, pair.document
        if place in batch.refused:
            return []
        runner = self._runner
        if not (runner.measure_without_text(pair).is_over or runner.measure(pair).is_over):
            return [pair]
        try:
            spans = runner.parts(pair, as_windows=True)
        except TextTooLong as error:
            batch.refused[place] = Failing.for_input(TextTooLong(f"documents[{index}]: {error}"))
            return []
        return [pair._replace(text=pair.text[span]) for span in spans]

    def _ranking(self, request: Request, logits: NDArray[np.float32]) -> list[dict[str, Any]]:
        """It is ordered by the logits, since an activation rounds high ones to the same score."""
        activate: Any = self._model.activation_fn
        if request.normalize:
            activate = torch.nn.Identity() if _ends_in_sigmoid(self._model) else _sigmoid
        with torch.inference_mode():
            scores = activate(torch.tensor(logits)[:, None]).flatten().tolist()
        return [
            {"index": index, "score": scores[index]}
            | ({"text": request.documents[index]} if request.return_documents else {})
            | ({"keep": request.keep[index]} if request.keep else {})
            for index in np.argsort(-logits, kind="stable")[: request.top_n].tolist()
        ]


def _read(name: str, dtype: str) -> CrossEncoder:
    model: CrossEncoder = read_model(CrossEncoder, name, dtype)
    if model.num_labels != 1:
        raise ValueError(
            f"the model {name!r} gives {model.num_labels} scores for a pair, and a ranking needs "
            "one; give a reranker, or serve this one with the handler pipeline"
        )
    return model


def _probe(model: CrossEncoder) -> torch.Tensor:
    return run_plainly(model, _default_prompt(model), _PROBES)


def _default_prompt(model: CrossEncoder) -> Prompt:
    return Prompt(model.prompts.get(model.default_prompt_name or ""))


def _ends_in_sigmoid(model: CrossEncoder) -> bool:
    """Whether the model's last layer gives probabilities, even before its `activation_fn`."""
    return isinstance(getattr(model[-1], "activation_function", None), torch.nn.Sigmoid)


def _sigmoid(logits: torch.Tensor) -> torch.Tensor:
    """In float32, every logit above 17 would become exactly 1."""
    return logits.double().sigmoid()
