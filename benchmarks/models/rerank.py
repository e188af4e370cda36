"""Pairs a second through the built-in `rerank`, against `CrossEncoder.predict` in this process."""

from collections.abc import Callable, Iterator
from typing import Any

from jitney import Queue
from jitney.cli.sample import sentences
from jitney.config.built_ins import BUILT_INS

from ..figures import Figure, compare_rates
from ..harness import Run, check, interleave, workers

_QUERIES, _DOCUMENTS = 12, 25


def reranking(run: Run) -> Iterator[Figure]:
    """`rerank` through the queue, against one in-process `CrossEncoder.predict` of all pairs.

    The default model ranks 25 documents for each of 12 queries, in 5 rounds. A query has eight
    words, and a document one to three sentences. int8's scores must be within 0.5 of `predict`'s.
    """
    import numpy
    from sentence_transformers import CrossEncoder

    texts = iter(sentences(_QUERIES * (1 + 3 * _DOCUMENTS)))
    requests: list[dict[str, Any]] = [
        {
            "query": " ".join(next(texts).split()[:8]),
            "documents": [
                " ".join(next(texts) for _ in range(1 + n % 3)) for n in range(_DOCUMENTS)
            ],
        }
        for _ in range(_QUERIES)
    ]
    pairs = [(one["query"], document) for one in requests for document in one["documents"]]
    model = CrossEncoder(BUILT_INS["rerank"].default_model, device="cpu")
    served = ("rerank", "--instances", "cpu")
    with (
        workers(run.url, ("float32", *served), ("int8", *served, "--dtype", "int8")),
        Queue("float32", run.url) as queue,
        Queue("int8", run.url) as int8_queue,
    ):
        contenders: dict[str, Callable[[], Any]] = {
            "ours": lambda: list(queue.map(requests)),
            "int8": lambda: list(int8_queue.map(requests)),
            "predict": lambda: model.predict(pairs),
        }
        expected = contenders["predict"]()
        for name, tolerance in (("ours", 1e-4), ("int8", 0.5)):  # Scores span -11 to 11.
            by_index = [sorted(one, key=lambda hit: hit["index"]) for one in contenders[name]()]
            scores = [hit["score"] for ranking in by_index for hit in ranking]
            check(numpy.allclose(scores, expected, atol=tolerance), f"rerank ({name})")
        ours, int8, predict = interleave(contenders, rounds=5).values()
    yield compare_rates("reranking, against `predict`", len(pairs), "pairs/s", ours, predict, 1.25)
    what = "reranking in int8, against float32"
    yield compare_rates(what, len(pairs), "pairs/s", int8, ours, 1.2)
