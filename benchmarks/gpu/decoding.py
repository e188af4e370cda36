"""How near decoding comes to the device's memory bandwidth, with short and long sequences.

A step must read every weight once, and every sequence's keys and values. Those bytes over the
step's time are set against the rate of a plain copy on the same device.
"""

import random
import statistics
import time
from collections.abc import Iterator

import torch

from jitney import Queue

from ..models.baselines import WORDS, Baselines
from . import outputs
from .report import Finding
from .sizes import Sizes

_SHORT_TOKENS = 64
_ROUNDS = 3


def measure(queue: Queue, plain: Baselines, size: Sizes, dtype: str) -> Iterator[Finding]:
    """The time is a caller's, so it includes the way through Redis and the worker."""
    model, count, steps = plain.model, size.requests_at_once, size.decode_steps
    bandwidth = _copy_bandwidth(model.device)
    yield Finding("memory bandwidth", f"{bandwidth / 1e9:,.0f} GB/s, read and written in a copy")
    weights = sum(weight.nbytes for weight in model.parameters())
    config = model.config
    cells = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    long = max(1, count // 8)
    mixed = [size.long_prompt_tokens] * long + [_SHORT_TOKENS] * (count - long)
    batches = {
        "1 short sequence": [_SHORT_TOKENS],
        f"{count} short sequences": [_SHORT_TOKENS] * count,
        f"{count} sequences, {long} of {size.long_prompt_tokens:,} tokens": mixed,
    }
    words = random.Random(0)
    for name, lengths in batches.items():
        prompts = [" ".join(words.choices(WORDS, k=length)) for length in lengths]
        _run(queue, prompts, 1)  # This leaves the prompts in the cache.
        rounds = [_run(queue, prompts, steps) for _ in range(_ROUNDS)]
        step_s = statistics.median(seconds for _, seconds in rounds) / steps
        cached = (sum(lengths) + len(lengths) * steps / 2) * cells * model.dtype.itemsize
        share = (weights + cached) / step_s / bandwidth
        rate = f"{1000 * step_s:.2f} ms a step, {len(lengths) / step_s:,.0f} tokens/s"
        yield Finding(f"decoding {name}", f"{rate}, {share:.0%} of the bandwidth")
    answers = [(prompt, steps, text) for prompt, text in zip(prompts, rounds[-1][0], strict=True)]
    finding = outputs.judge_texts(answers, model, plain.tokenizer, dtype)
    yield finding._replace(what="tokens of short and long sequences, against the plain model")


def _run(queue: Queue, prompts: list[str], steps: int) -> tuple[list[str], float]:
    began = time.perf_counter()
    tasks = queue.submit_many([{"prompt": prompt, "max_tokens": steps} for prompt in prompts])
    return [task.result()["text"] for task in tasks], time.perf_counter() - began


def _copy_bandwidth(device: torch.device) -> float:
    """Bytes a second. The buffers are many times the size of any cache."""
    source = torch.rand(2**24 if device.type == "cpu" else 2**28, device=device)
    target, copies = source.clone(), 20
    target[0].item()  # Reading a value waits for the device.
    began = time.perf_counter()
    for _ in range(copies):
        target.copy_(source)
    target[0].item()
    return 2 * copies * source.nbytes / (time.perf_counter() - began)
