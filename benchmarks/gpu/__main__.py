"""python -m benchmarks.gpu: the comparisons of embeddings and generation, on a GPU.

It prints a Markdown table under the card's name. The targets are in the report of `check`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from .. import generation, throughput
from ..generation_baselines import MODEL, Setup
from ..harness import Row, redis_server
from . import random_models, sampling, sizes

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_NAMES = ("embeddings", "generate", "prefix", "sampling")


def main() -> None:
    options = _options()
    device = torch.device(options.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        sys.exit(
            f"there is no GPU to measure: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices. To see only that this benchmark runs: "
            'make bench-gpu ARGS="--device cpu --dtype float32 --tiny"'
        )
    disable_progress_bar()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, not a GPU"
    with tempfile.TemporaryDirectory() as scratch:
        embedder, generator, weights = _models(options, options.keep or Path(scratch))
        print(f"{card}; torch {torch.__version__}; {options.dtype}; {weights}\n")
        print("| | jitney | baseline | ratio |\n|---|---|---|---|", flush=True)
        benchmarks = _benchmarks(options, embedder, generator, Path(scratch))
        for name in options.names or _NAMES:
            with redis_server() as url:
                for row in benchmarks[name](url):
                    print("|", " | ".join(row[:4]), "|", flush=True)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(_NAMES)}; all by default")
    add("--device", default="cuda:0")
    add("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    add("--random", action="store_true", help="random weights, as when no hub is reachable")
    add("--keep", type=Path, metavar="FOLDER", help="leave the random models here")
    add("--tiny", action="store_true", help="small random models and few tasks, to try the code")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_NAMES):
        parser.error(f"no benchmark {min(unknown)!r}; there are {', '.join(_NAMES)}")
    return options


def _models(options: argparse.Namespace, folder: Path) -> tuple[str, str, str]:
    """The embedding model, the language model, and what to say of them."""
    if not (options.random or options.tiny):
        try:
            for name in (_EMBEDDER, MODEL):
                AutoConfig.from_pretrained(name)
            return _EMBEDDER, MODEL, "all-MiniLM-L6-v2 and SmolLM2-135M-Instruct"
        except OSError:
            print("No hub is reachable, so the models get random weights.", file=sys.stderr)
    shapes = "tiny models" if options.tiny else "the shapes of all-MiniLM-L6-v2 and SmolLM2-135M"
    return (
        random_models.embedder(folder / "embedder", "tiny" if options.tiny else "MiniLM-L6"),
        random_models.generator(folder / "generator", "tiny" if options.tiny else "SmolLM2-135M"),
        f"random weights in {shapes}",
    )


def _benchmarks(
    options: argparse.Namespace, embedder: str, generator: str, scratch: Path
) -> dict[str, Callable[[str], Iterator[Row]]]:
    size = sizes.TINY if options.tiny else sizes.FULL
    texts, texts_at_once, requests, requests_at_once = size[:4]
    on = (options.device, options.dtype)
    setup = Setup(generator, *on, requests, requests_at_once, for_gpu=True)

    def sample(url: str) -> Iterator[Row]:
        shape = "tiny" if options.tiny else "Qwen2.5-0.5B"
        model = random_models.generator(scratch / "sampler", shape, *on)
        steps = (sizes.TINY if options.device == "cpu" else size).decode_steps
        return sampling.cost(url, setup._replace(model=model, cache_tokens=4096), shape, steps)

    return {
        "embeddings": lambda url: throughput.embeddings(url, embedder, *on, texts, texts_at_once),
        "generate": partial(generation.mixed, setup=setup),
        "prefix": partial(generation.shared_prefix, setup=setup),
        "sampling": sample,
    }


if __name__ == "__main__":
    main()
