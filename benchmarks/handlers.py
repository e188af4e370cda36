"""The handlers that benchmarks serve."""

import time
from typing import Any

NOOP = ("benchmarks.handlers:noop", "--max-batch-size", "64")
ACCELERATOR = ("benchmarks.handlers:accelerator", "--max-batch-size", "64")
"""These two are a worker's arguments."""


def noop(inputs: Any) -> Any:
    return inputs


def sizes(inputs: list[bytes]) -> list[int]:
    return [*map(len, inputs)]


def accelerator(inputs: Any) -> Any:
    """A device with a fixed cost for each batch, and a small one for each task."""
    time.sleep(accelerator_s(len(inputs)))
    return inputs


def accelerator_s(batch_size: int) -> float:
    return 0.008 + 0.00005 * batch_size


def ten_ms(inputs: Any) -> Any:
    """A device that takes the same time over a batch of any size."""
    time.sleep(0.01)
    return inputs


def sleeper(seconds: list[float]) -> list[float]:
    time.sleep(max(seconds))
    return seconds


def failing(inputs: list[object]) -> list[Exception]:
    return [ValueError(f"cannot serve {one}") for one in inputs]
