"""The benchmarks of embeddings and generation, on a GPU.

Their figures have no targets. Those for a GPU are in the report of `check`.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy
import torch
from transformers import AutoConfig

from jitney.cli.sample import sentences

from ..figures import Figure, compare_rates
from ..harness import EMBEDDING_MODEL, Run, check, interleave
from ..models import generation, random_models
from ..models.baselines import MODEL, Setup
from ..models.sampling import sampling_cost
from . import sizes
from .embedding import embedders


def embeddings(run: Run) -> Iterator[Figure]:
    """`embed` through the queue, against in-process `encode` on the same card, in 5 rounds.

    all-MiniLM-L6-v2 embeds 16,384 sentences in batches of 256.
    """
    device, size = _device(run), _sizes(run)
    model, weights = _model(run, EMBEDDING_MODEL, "MiniLM-L6", random_models.embedder)
    texts, tolerance = sentences(size.texts), 1e-4 if run.dtype == "float32" else 2e-2
    with embedders(run.url, model, device, run.dtype, texts, size.texts_at_once) as (queued, plain):
        check(numpy.allclose(queued(), plain(), atol=tolerance), "embed")
        ours, theirs = interleave({"ours": queued, "encode": plain}, rounds=5).values()
    figure = compare_rates("embeddings, against `encode`", len(texts), "texts/s", ours, theirs)
    yield _on_the_card(figure, run, weights)


def generate(run: Run) -> Iterator[Figure]:
    """As `generate`, with 128 requests, 32 at a time, and the baselines on the same card."""
    return _generation(run, generation.mixed)


def prefix(run: Run) -> Iterator[Figure]:
    """As `prefix`, with 128 requests, 32 at a time, and the baselines on the same card."""
    return _generation(run, generation.shared_prefix)


def sampling(run: Run) -> Iterator[Figure]:
    """As `sampling`, with 128 steps in a round."""
    device, shape = _device(run), "tiny" if run.tiny else "Qwen2.5-0.5B"
    steps = (sizes.TINY if device == "cpu" else _sizes(run)).decode_steps
    with tempfile.TemporaryDirectory() as folder:
        model = random_models.generator(Path(folder), shape, device, run.dtype)
        for figure in sampling_cost(run.url, Setup(model, device, run.dtype), steps):
            yield _on_the_card(figure, run, f"random weights in the shape {shape}")


def _generation(run: Run, measure: Callable[[Run, Setup], Iterator[Figure]]) -> Iterator[Figure]:
    device, size = _device(run), _sizes(run)
    model, weights = _model(run, MODEL, "SmolLM2-135M", random_models.generator)
    setup = Setup(model, device, run.dtype, size.requests, size.requests_at_once, for_gpu=True)
    for figure in measure(run, setup):
        yield _on_the_card(figure, run, weights)


def _device(run: Run) -> str:
    device, count = torch.device(run.device or "cuda:0"), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= count:
        raise LookupError(
            f"there is no GPU to measure: torch {torch.__version__} sees {count} CUDA devices. To "
            'see only that this runs: make bench-gpu ARGS="--device cpu --dtype float32 --tiny"'
        )
    return str(device)


def _sizes(run: Run) -> sizes.Sizes:
    return sizes.TINY if run.tiny else sizes.FULL


def _model(run: Run, name: str, shape: str, make: Callable[[Path, str], str]) -> tuple[str, str]:
    """The real model if it is wanted and a hub has it, or a random one, and what to say of it."""
    if not (run.random or run.tiny):
        with suppress(OSError):
            AutoConfig.from_pretrained(name)
            return name, name
    # The benchmark's temporary folder is removed when it ends.
    folder, shape = run.keep or Path(tempfile.mkdtemp()), "tiny" if run.tiny else shape
    return make(folder / make.__name__, shape), f"random weights in the shape {shape}"


def _on_the_card(figure: Figure, run: Run, weights: str) -> Figure:
    """It names the card, so that it cannot be taken for a CPU's figure of the same name."""
    device = _device(run)
    card = torch.cuda.get_device_name(device) if "cuda" in device else f"{device}, not a GPU"
    what = f"{figure.what}, on {card}"
    return msgspec.structs.replace(figure, what=what, target=None, note=f"{run.dtype}; {weights}")
