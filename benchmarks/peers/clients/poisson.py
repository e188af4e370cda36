"""Open-loop arrivals: a task is due whether or not earlier ones have been sent or answered.

Latency counts from when a task was due, so a contender that holds up its sender pays for it.
"""

import asyncio
import queue
import random
import time
from bisect import bisect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

# uvloop rounds a shorter sleep down to none, and would spin on a core that the server needs.
_LOOP_TICK_S = 0.001


class Answers(NamedTuple):
    outputs: list[Any]
    latencies: list[float]


def offsets(rate: float, seconds: float, seed: int) -> list[float]:
    """When each task is due. A Poisson process, given its count, is sorted uniform draws.

    Fixing the count keeps a short run at 95% of capacity from drawing 105%.
    """
    rng = random.Random(seed)
    return sorted(rng.uniform(0, seconds) for _ in range(max(1, round(rate * seconds))))


def drive(
    offsets: Sequence[float],
    inputs: Sequence[Any],
    send: Callable[[Sequence[Any]], Iterable[Any]],
    wait: Callable[[Any], Any],
) -> Answers:
    """One thread sends whatever is due, and this one waits on the handles in order."""
    handles: queue.SimpleQueue[Any] = queue.SimpleQueue()
    began = time.perf_counter()

    def send_when_due() -> None:
        sent = 0
        while sent < len(offsets):
            time.sleep(max(0, began + offsets[sent] - time.perf_counter()))
            due = max(sent + 1, bisect(offsets, time.perf_counter() - began))
            for handle in send(inputs[sent:due]):
                handles.put(handle)
            sent = due

    answers = Answers([], [])
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send_when_due)
        sending.add_done_callback(handles.put)
        for offset in offsets:
            if (handle := handles.get()) is sending:  # It ended early, so this raises its error.
                sending.result()
            answers.outputs.append(wait(handle))
            answers.latencies.append(time.perf_counter() - began - offset)
    return answers


async def drive_async(
    offsets: Sequence[float], inputs: Sequence[Any], call: Callable[[Any], Awaitable[Any]]
) -> Answers:
    """Each task is a call of its own, started when it is due."""
    answers = Answers([None] * len(inputs), [0.0] * len(inputs))
    began = time.perf_counter()

    async def answer(index: int) -> None:
        answers.outputs[index] = await call(inputs[index])
        answers.latencies[index] = time.perf_counter() - began - offsets[index]

    async with asyncio.TaskGroup() as calls:
        for index, offset in enumerate(offsets):
            while (early := began + offset - time.perf_counter()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(max(early, _LOOP_TICK_S))
            calls.create_task(answer(index))
    return answers
