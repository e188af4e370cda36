"""Reading a whole file takes seconds, so it is done in threads, a step at a time."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from .. import limits
from .results import ResultLine

T = TypeVar("T")


async def in_turns(steps: Iterator[T], turns: asyncio.Semaphore) -> AsyncGenerator[T, None]:
    """Take each step in a thread, once it has one of the turns."""
    while True:
        async with turns:
            step = await asyncio.to_thread(_next_as_list, steps)
        if not step:
            return
        yield step[0]


def in_steps(lines: Iterable[ResultLine]) -> Iterator[list[ResultLine]]:
    step, size = [], 0
    for line in lines:
        step.append(line)
        if (size := size + len(line.text)) >= limits.FILE_PAGE_BYTES:
            yield step
            step, size = [], 0
    yield step


def _next_as_list(steps: Iterator[T]) -> list[T]:
    """StopIteration cannot pass from a thread to the event loop."""
    return [*islice(steps, 1)]
