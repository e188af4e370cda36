"""The handlers that benchmarks serve."""

import asyncio
import time
from typing import Any


def noop(inputs: Any) -> Any:
    return inputs


def sizes(inputs: list[bytes]) -> list[int]:
    return [*map(len, inputs)]


def accelerator(inputs: Any) -> Any:
    """A device with a fixed cost for each batch, and a small one for each task."""
    time.sleep(0.008 + 0.00005 * len(inputs))
    return inputs


def ten_ms(inputs: Any) -> Any:
    """A device that takes the same time over a batch of any size."""
    time.sleep(0.01)
    return inputs


def sleeper(seconds: list[float]) -> list[float]:
    time.sleep(max(seconds))
    return seconds


def filler(sizes: list[int]) -> list[bytes]:
    return [bytes(size) for size in sizes]


class SlowToLoad:
    """A model that takes a second to load, and a fifth of one for a batch."""

    def __init__(self) -> None:
        time.sleep(1)

    def __call__(self, inputs: Any) -> Any:
        time.sleep(0.2)
        return inputs


def twenty_ms(inputs: Any) -> Any:
    time.sleep(0.02)
    return inputs


def before(item: Any) -> Any:
    time.sleep(0.002)
    return item


def after(item: Any) -> Any:
    time.sleep(0.001)
    return item


async def remote(inputs: Any) -> Any:
    """A call to a server that takes 200 ms, however many others are under way."""
    await asyncio.sleep(0.2)
    return inputs


def failing(inputs: list[object]) -> list[Exception]:
    return [ValueError(f"cannot serve {one}") for one in inputs]
