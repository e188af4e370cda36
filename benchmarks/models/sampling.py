"""What sampling and a JSON schema add to a step of `generate`, as a caller sees it."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jitney import Queue

from ..figures import Figure, Target
from ..harness import Run, check, interleave
from .baselines import Setup
from .generation import Requests, generate, served

TOP_K = 50
KINDS: dict[str, dict[str, float]] = {
    "top_k and top_p": {"temperature": 0.8, "top_k": TOP_K, "top_p": 0.9},
    "top_p alone": {"temperature": 0.8, "top_p": 0.9},
}
_SEQUENCES, _TOKENS, _END_TOKEN = 8, 32, 2
_TARGET = Target(most=1.1)
_TRIP = {
    "type": "object",
    "properties": {
        "driver": {"type": "string", "maxLength": 20},
        "seats": {"type": "integer", "minimum": 1, "maximum": 99},
        "paid": {"enum": ["cash", "card"]},
        "route": {"type": "string", "maxLength": 60},
    },
    "required": ["driver", "seats", "paid", "route"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _TRIP, "minItems": 10}
"""It cannot end within _TOKENS, so both sides compute the same number of tokens."""


def large_vocabulary(run: Run) -> Iterator[Figure]:
    """A sampled step of eight sequences against a greedy one, over 151,936 tokens.

    The model has random weights in the shape of Qwen2.5 0.5B, in float32. Each of 7 rounds has 8
    steps, from prompts of one token. `top_k` is 50, and `top_p` is 0.9.
    """
    from . import random_models

    with tempfile.TemporaryDirectory() as folder:
        model = random_models.generator(Path(folder), "Qwen2.5-0.5B")
        yield from sampling_cost(run.url, Setup(model), steps=8)


def sampling_cost(url: str, setup: Setup, steps: int) -> Iterator[Figure]:
    with served(url, "q", setup._replace(batch_size=_SEQUENCES, cache_tokens=4096)) as queue:
        kinds = {**KINDS, "greedy": {}}
        runs = {name: partial(_decode, queue, kind, steps) for name, kind in kinds.items()}
        step_ms = _step_ms(interleave(runs, rounds=7, warm_up=True), steps)
    for name, kind in KINDS.items():
        what, target = f"a step of eight with {name}", _TARGET if "top_k" in kind else None
        yield Figure(what, step_ms[name], "ms", step_ms["greedy"], target)


def _decode(queue: Queue, kind: dict[str, float], steps: int) -> None:
    """The prompt is one token, so every step only decodes."""
    request = {"prompt": "the", "max_tokens": steps} | kind
    tasks = queue.submit_many([request | {"seed": seed} for seed in range(_SEQUENCES)])
    check(all(task.result()["output_tokens"] == steps for task in tasks), "sampling")


def json_schema(run: Run) -> Iterator[Figure]:
    """A step under a JSON schema against one of free text, in 9 rounds.

    SmolLM2-135M-Instruct writes 32 tokens after a short prompt. The schema cannot end so soon.
    """
    with served(run.url, "q", Setup()) as queue:
        for count in (1, _SEQUENCES):
            plain = [{"prompt": f"Trips of day {n}:", "max_tokens": _TOKENS} for n in range(count)]
            sides: dict[str, Requests] = {
                "held": [one | {"json_schema": _SCHEMA} for one in plain],
                "free": [one | {"logit_bias": {_END_TOKEN: -100}} for one in plain],
            }
            for name, side in sides.items():  # This also compiles the schema.
                for output in (task.result() for task in queue.submit_many(side)):
                    is_held = output["text"].startswith('[{"driver":')
                    check(output["output_tokens"] == _TOKENS and is_held == (name == "held"), name)
            runs = {name: partial(generate, queue, side) for name, side in sides.items()}
            held, free = _step_ms(interleave(runs, rounds=9), _TOKENS).values()
            yield Figure(f"a step of {count} under a JSON schema", held, "ms", free, _TARGET)


def _step_ms(seconds: dict[str, list[float]], steps: int) -> dict[str, list[float]]:
    return {name: [1000 * one / steps for one in rounds] for name, rounds in seconds.items()}
