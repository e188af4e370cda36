"""What the client's core may ask of a driver."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, TypeVar

from ...broker.redis.calls import MAX_TASKS, Call, T

Item = TypeVar("Item")
Item_contra = TypeVar("Item_contra", contravariant=True)
Work = Callable[[], Coroutine[Any, Any, None]]
SendAll = Callable[[list[Item], "Driver"], Awaitable[None]]


class Signal(Protocol):
    """Wakes one caller, once."""

    def set(self) -> None:
        """Any thread may call it, any number of times."""

    async def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it was set in time."""


class Batcher(Protocol[Item_contra]):
    """Sends the items that come during a round trip together in the next, and delays none."""

    async def add(self, item: Item_contra) -> None: ...


class Driver(ABC):
    """One client's connections to Redis, its ways to wait, and its work in the background."""

    def __init__(self, url: str, queue: str) -> None:
        self._url, self._queue = url, queue

    @abstractmethod
    async def pipeline(
        self,
        calls: Sequence[Call[Any]],
        retry_s: float = 0,
        repeated: bool = False,
        queue: str = "",
    ) -> list[Any]:
        """Make a round trip to the server of the client's own queue, or of another."""

    async def call(self, call: Call[T], retry_s: float = 0, queue: str = "") -> T:
        answer: T = (await self.pipeline([call], retry_s, queue=queue))[0]
        return answer

    async def call_for_each(
        self,
        items: Sequence[Item],
        call_for: Callable[[Sequence[Item]], Call[list[T]]],
        retry_s: float,
    ) -> list[T]:
        """An answer for every item, from as many calls as it takes of one that may stop short."""
        answers: list[T] = []
        while page := items[len(answers) : len(answers) + MAX_TASKS]:
            answers += await self.call(call_for(page), retry_s)
        return answers

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def signal(self) -> Signal: ...

    @abstractmethod
    def lock(self) -> AbstractAsyncContextManager[Any]: ...

    @abstractmethod
    def batcher(self, name: str, send_all: SendAll[Item]) -> Batcher[Item]: ...

    @abstractmethod
    def start(self, name: str, work: Work) -> None:
        """Do some work in the background."""

    @abstractmethod
    def keep_running(self, name: str, work: Work) -> None:
        """Start lasting work, unless it already runs where the caller can count on it."""

    @abstractmethod
    def apart(self) -> AbstractContextManager["Driver"]:
        """A driver for lasting work, which no caller can hold up."""

    @abstractmethod
    async def run_blocking(self, function: Callable[[], T]) -> T: ...

    @abstractmethod
    def close(self) -> None:
        """Drop the connections, once the work in the background has ended. It does not wait."""
