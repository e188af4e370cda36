"""The check's steps that serve a random model through a real Redis and worker.

The plain model shares the device with the worker, in the same precision, and they take turns.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from jitney import Queue
from jitney.base.host import devices
from jitney.cli.sample import sentences

from ..figures import compare_rates
from ..harness import interleave, redis_server
from ..models import generation, random_models
from ..models.baselines import Baselines, Setup, workload
from ..models.sampling import KINDS, TOP_K
from . import decoding, outputs, sizes, speed_ups
from .busy import judge_busy
from .embedding import embedders
from .report import Finding, beside_target

_ROUNDS = 3
_EMBED_TARGET, _GENERATE_TARGET = 2, 4
# More than the running requests can hold, and 1 GiB for the decoder in half precision.
_CACHE_TOKENS = 32768
# The worker writes to this process's own output, which the check keeps in the step's folder.
_LOGGING = ("--log-level", "info", "--log-format", "json")


def embed(device: str, dtype: str, folder: Path) -> Iterator[Finding]:
    devices.select(device)
    size, shape = _scaled(device, "BERT-base")
    model = random_models.embedder(folder / "model", shape, device, dtype)
    yield Finding("model", f"{shape}, {size.texts:,} texts in batches of {size.texts_at_once}")
    texts = sentences(size.texts)
    on = (model, device, dtype, texts, size.texts_at_once)
    with redis_server() as url, embedders(url, *on, *_LOGGING) as (ours, encode):
        yield from _speed_ups("embed", device, dtype, folder)
        rounds, plain, seconds = _race(ours, encode)
        yield outputs.judge_vectors(rounds, plain, dtype)
        yield _speed("encode", len(texts), "texts/s", seconds, _EMBED_TARGET, device)
        yield judge_busy(device, ours)
    yield from _lost_instances(folder)


def generate(device: str, dtype: str, folder: Path) -> Iterator[Finding]:
    devices.select(device)
    size, shape = _scaled(device, "Llama-3.2-1B")
    model = random_models.generator(folder / "model", shape, device, dtype)
    yield Finding("model", f"{shape}, {size.requests} requests, {size.requests_at_once} at a time")
    setup = Setup(
        model, device, dtype, batch_size=size.requests_at_once, cache_tokens=_CACHE_TOKENS
    )
    requests = workload(size.requests, shared_prefix=False)
    plain = Baselines(setup)  # It loads first, since the worker sizes its cache from what is free.
    with redis_server() as url, generation.served(url, "generate", setup, *_LOGGING) as queue:
        yield from _speed_ups("generate", device, dtype, folder)
        rounds, _, seconds = _race(
            lambda: generation.generate(queue, requests), lambda: plain.static(requests)
        )
        answers = {
            (request["prompt"], request["max_tokens"], text)
            for texts in rounds
            for request, text in zip(requests, texts, strict=True)
        }
        yield outputs.judge_texts(answers, plain.model, plain.tokenizer, dtype)
        count = 60 * len(requests)
        yield _speed("static generate()", count, "requests/min", seconds, _GENERATE_TARGET, device)
        yield from _sampling(queue, requests, plain, dtype)
        yield from decoding.measure(queue, plain, size, dtype)
        backlog = workload(4 * size.requests, shared_prefix=False)
        yield judge_busy(device, lambda: generation.generate(queue, backlog))
    yield from _lost_instances(folder)


def _sampling(
    queue: Queue, greedy: generation.Requests, plain: Baselines, dtype: str
) -> Iterator[Finding]:
    """Whether sampled tokens are among the top k, and what sampling costs."""
    kinds = {
        name: [one | settings | {"seed": seed} for seed, one in enumerate(greedy)]
        for name, settings in KINDS.items()
    }
    texts, _ = (generation.generate(queue, requests) for requests in kinds.values())
    answers = [
        (one["prompt"], one["max_tokens"], text) for one, text in zip(greedy, texts, strict=True)
    ]
    finding = outputs.judge_texts(answers, plain.model, plain.tokenizer, dtype, TOP_K)
    yield finding._replace(what=f"sampled tokens, against the plain model's top {TOP_K}")
    contenders = {
        name: partial(generation.generate, queue, requests)
        for name, requests in (kinds | {"greedy": greedy}).items()
    }
    seconds = interleave(contenders, _ROUNDS)
    for name in kinds:
        rounds = seconds[name], seconds["greedy"]
        cells = compare_rates(name, 60 * len(greedy), "requests/min", *rounds).cells()
        result = "{ratio} times: {jitney}".format_map(cells)
        yield Finding(f"speed with {name}, against greedy", result)


def _scaled(device: str, shape: str) -> tuple[sizes.Sizes, str]:
    """The work and the model's shape for this device. Both are tiny on a CPU."""
    return (sizes.TINY, "tiny") if device == "cpu" else (sizes.FULL, shape)


def _race(
    ours: Callable[[], Any], theirs: Callable[[], Any]
) -> tuple[list[Any], Any, list[list[float]]]:
    """Our outputs in every round, their output, and both sides' seconds after a warm-up round."""
    rounds, plain = [ours()], theirs()
    seconds = interleave({"ours": lambda: rounds.append(ours()), "theirs": theirs}, _ROUNDS)
    return rounds, plain, list(seconds.values())


def _speed(
    baseline: str, count: int, unit: str, seconds: list[list[float]], target: int, device: str
) -> Finding:
    ours, theirs = seconds
    figure = compare_rates(f"speed, against {baseline}", count, unit, ours, theirs, target)
    result = "{ratio} times: {jitney} against {baseline}".format_map(figure.cells())
    return beside_target(figure.what, result, f"{target} times", not figure.missed, device)


def _events(folder: Path) -> list[dict[str, Any]]:
    return speed_ups.events_in((folder / "output").read_text(errors="replace"))


def _speed_ups(handler: str, device: str, dtype: str, folder: Path) -> Iterator[Finding]:
    capability = None if device == "cpu" else torch.cuda.get_device_capability(device)
    return speed_ups.judge(_events(folder), handler, capability, dtype)


def _lost_instances(folder: Path) -> Iterator[Finding]:
    """The worker retries the tasks of an instance that crashed, so the outputs do not show it."""
    for event in _events(folder):
        if event["event"] == "instance_lost":
            yield Finding("an instance crashed", f"it {event['how']}", "FAILED")
