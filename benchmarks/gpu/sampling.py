"""What sampling adds to a step of eight sequences, on a model with a large vocabulary."""

import statistics
from collections.abc import Iterator
from functools import partial

from jitney import Queue

from .. import generation
from ..generation_baselines import Setup
from ..harness import Row, check, interleave, spread

TOP_K = 50
KINDS: dict[str, dict[str, float]] = {
    "top_k and top_p": {"temperature": 0.8, "top_k": TOP_K, "top_p": 0.9},
    "top_p alone": {"temperature": 0.8, "top_p": 0.9},
}
_SEQUENCES, _ROUNDS = 8, 5


def cost(url: str, setup: Setup, shape: str, steps: int) -> Iterator[Row]:
    """A ratio is the time of a sampled step over that of a greedy one, as a caller sees them."""
    with generation.served(url, "generate", setup._replace(batch_size=_SEQUENCES)) as queue:
        kinds = KINDS | {"greedy": {}}
        runs = {name: partial(_decode, queue, kind, steps) for name, kind in kinds.items()}
        interleave(runs, 1)
        seconds = interleave(runs, _ROUNDS)
    greedy = seconds.pop("greedy")
    for name, sampled in seconds.items():
        ours, theirs = (
            f"{1000 * statistics.median(times) / steps:.2f} ms" for times in (sampled, greedy)
        )
        ratios = [own / base for own, base in zip(sampled, greedy, strict=True)]
        what = f"a step of eight in the shape {shape}, with {name} against greedy"
        yield Row(what, ours, theirs, spread(ratios))


def _decode(queue: Queue, kind: dict[str, float], steps: int) -> None:
    """The prompt is one token, so every step only decodes."""
    request = {"prompt": "the", "max_tokens": steps} | kind
    tasks = queue.submit_many([request | {"seed": seed} for seed in range(_SEQUENCES)])
    check(all(task.result()["output_tokens"] == steps for task in tasks), "sampling")
