"""What an engine needs around its forward pass to embed as sentence-transformers does.

It fits models that take the mean of their tokens and normalise it, as all-MiniLM-L6-v2 does.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
from tokenizers import Tokenizer

from ..job import Job
from .base import BlockingClient

Forward = Callable[[numpy.ndarray, numpy.ndarray], numpy.ndarray]
"""From padded token ids and their mask to a vector for each token."""

_MAX_TOKENS = 256


class EncoderClient(BlockingClient):
    """Calls an engine in-process. As `encode` does, it batches texts of like length.

    An engine that has several streams is given a batch for each at the same time.
    """

    def __init__(self, job: Job, forward: Forward, streams: int = 1) -> None:
        super().__init__(lambda text: self.map([text]), lambda vectors: vectors[0])
        self._forward = forward
        self._callers = ThreadPoolExecutor(streams)
        self._batch = job.batch
        self._tokenizer = Tokenizer.from_pretrained(job.model)
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        self._tokenizer.no_padding()

    def map(self, inputs: list[Any]) -> list[Any]:
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch(inputs)]
        order = sorted(range(len(tokens)), key=lambda index: -len(tokens[index]))
        batches = (
            [tokens[index] for index in order[first : first + self._batch]]
            for first in range(0, len(order), self._batch)
        )
        embedded = itertools.chain(*self._callers.map(self._embed, batches))
        vectors = dict(zip(order, embedded, strict=True))
        return [vectors[index].tobytes() for index in range(len(inputs))]

    def _embed(self, rows: list[list[int]]) -> numpy.ndarray:
        lengths = numpy.array([len(row) for row in rows])
        mask = numpy.arange(lengths.max()) < lengths[:, None]
        ids = numpy.zeros(mask.shape, "int64")
        ids[mask] = numpy.concatenate(rows)
        sums = numpy.einsum("btd,bt->bd", self._forward(ids, mask), mask.astype("float32"))
        return sums / numpy.linalg.norm(sums, axis=1, keepdims=True)
