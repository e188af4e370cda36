"""The ways of sending that workloads need, built on a blocking client or on an asyncio one."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ..job import WINDOW
from . import poisson


class Client(ABC):
    @abstractmethod
    def call(self, value: Any) -> Any:
        """Send one task and wait for its output."""

    @abstractmethod
    def saturate(self, inputs: list[Any]) -> list[Any]:
        """Keep the window full, sending in the way that `pace` does."""

    @abstractmethod
    def pace(self, inputs: list[Any], offsets: list[float]) -> poisson.Answers:
        """Send each task when it is due."""

    def map(self, inputs: list[Any]) -> list[Any]:
        """Keep the window full in the fastest way that there is."""
        return self.saturate(inputs)


class BlockingClient(Client):
    """For a queue with one worker, whose results come in the order of the tasks."""

    def __init__(self, send: Callable[[Any], Any], wait: Callable[[Any], Any]) -> None:
        self._send = send
        self._wait = wait

    def call(self, value: Any) -> Any:
        return self._wait(self._send(value))

    def saturate(self, inputs: list[Any]) -> list[Any]:
        outputs, flight = [], deque[Any]()
        for value in inputs:
            if len(flight) == WINDOW:
                outputs.append(self._wait(flight.popleft()))
            flight.append(self._send(value))
        return outputs + [self._wait(handle) for handle in flight]

    def pace(self, inputs: list[Any], offsets: list[float]) -> poisson.Answers:
        return poisson.drive(offsets, inputs, lambda due: map(self._send, due), self._wait)


class AsyncClient(Client):
    def __init__(
        self, runner: asyncio.Runner, call: Callable[[Any], Awaitable[Any]], window: int = WINDOW
    ) -> None:
        self._window = window
        self._loop = runner.get_loop()
        self._call = call

    def call(self, value: Any) -> Any:
        return self._loop.run_until_complete(self._call(value))

    def saturate(self, inputs: list[Any]) -> list[Any]:
        outputs: list[Any] = [None] * len(inputs)
        unsent = enumerate(inputs)

        async def caller() -> None:
            for index, value in unsent:
                outputs[index] = await self._call(value)

        async def callers() -> None:
            await asyncio.gather(*(caller() for _ in range(min(self._window, len(inputs)))))

        self._loop.run_until_complete(callers())
        return outputs

    def pace(self, inputs: list[Any], offsets: list[float]) -> poisson.Answers:
        return self._loop.run_until_complete(poisson.drive_async(offsets, inputs, self._call))
