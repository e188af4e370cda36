"""The client for asyncio. Trips to Redis run in threads; waiting for a result takes none."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
)
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any, Self, Unpack

from .encoding import BulkOptions, Options, encode_id, wire_options
from .handles import TaskHandle, all_admitted, timed_out
from .replies import Waiter
from .session import Session
from .slot import Slot
from .streaming import LOOK_AGAIN_S, START, Place, Reading
from .waking import end, signal, waker
from .window import Window

Inputs = Iterable[object] | AsyncIterable[object]


class AsyncTask(TaskHandle):
    """Task's twin, with await."""

    __slots__ = ()

    async def result(self, timeout: float | None = None) -> Any:
        await _wait(self._session, self._slot, timeout)
        return self._slot.output()

    async def stream(self) -> AsyncGenerator[Any, None]:
        async with aclosing(self._chunks(START, _fetch)) as chunks:
            async for chunk, _ in chunks:
                yield chunk
        self._slot.output()

    async def _chunks(
        self, after: Place, fetch: Callable[[Reading], Awaitable[None]]
    ) -> AsyncGenerator[tuple[Any, Place], None]:
        pushed = asyncio.Event()
        with closing(Reading(self._session, self._slot, waker(pushed.set), after)) as reading:
            while reading.ready or not reading.ended:
                if reading.ready:
                    yield reading.ready.popleft(), reading.place
                elif reading.must_fetch or not await _is_set(pushed, LOOK_AGAIN_S):
                    await fetch(reading)
                else:
                    pushed.clear()
                    reading.take_pushed()

    async def status(self) -> str:
        return await asyncio.to_thread(self._session.status, self._slot)

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._session.cancel, self._slot)


class AsyncQueue:
    """Queue's twin, with await and async for. Any number of event loops may share one."""

    def __init__(self, name: str, url: str | None = None) -> None:
        self._session = Session(name, url)

    async def submit(self, input: object, **options: Unpack[Options]) -> AsyncTask:
        return await submit(self._session, input, options)

    async def submit_many(self, inputs: Inputs, **options: Unpack[BulkOptions]) -> list[AsyncTask]:
        wire = wire_options(options)
        values = [value async for value in _each(inputs)]
        outcomes = await asyncio.to_thread(self._session.submit_all, values, wire)
        return all_admitted(outcomes, partial(AsyncTask, self._session))

    def map(
        self,
        inputs: Inputs,
        window: int = 1024,
        *,
        return_exceptions: bool = False,
        **options: Unpack[BulkOptions],
    ) -> AsyncGenerator[Any, None]:
        return self._map(_each(inputs), Window(self._session, window, options, return_exceptions))

    async def _map(
        self, inputs: AsyncIterator[object], window: Window
    ) -> AsyncGenerator[Any, None]:
        more = True
        try:
            while more or window:
                if more and (room := window.room):
                    values = await _take(inputs, room)
                    more = len(values) == room
                    await _send(window, values)
                elif window.must_send:
                    await asyncio.sleep(await _send(window, []))
                else:
                    if slot := window.awaited():
                        await _wait(self._session, slot, None)
                    for output in window.take():
                        yield output
        finally:
            await asyncio.to_thread(window.close)

    def task(self, task_id: str) -> AsyncTask:
        return AsyncTask(self._session, Slot(encode_id(task_id)))

    async def close(self) -> None:
        self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def submit(
    session: Session, value: object, options: Mapping[str, object], fresh_id: bytes = b""
) -> AsyncTask:
    sent, wake = signal()
    slot, rider = session.submit(value, options, wake, may_block=False, fresh_id=fresh_id)
    await sent
    if rider.error:
        raise rider.error
    return AsyncTask(session, slot)


async def _fetch(reading: Reading) -> None:
    await asyncio.to_thread(reading.fetch)


async def _each(inputs: Inputs) -> AsyncIterator[object]:
    if isinstance(inputs, AsyncIterable):
        async for value in inputs:
            yield value
    else:
        for value in inputs:
            yield value


async def _take(inputs: AsyncIterator[object], count: int) -> list[object]:
    values = []
    async for value in inputs:
        values.append(value)
        if len(values) == count:
            break
    return values


async def _send(window: Window, values: list[object]) -> float:
    """If we are cancelled, let the thread finish first: it is still changing the window."""
    sending = asyncio.ensure_future(asyncio.to_thread(window.send, values))
    try:
        return await asyncio.shield(sending)
    except asyncio.CancelledError:
        await asyncio.gather(sending, return_exceptions=True)
        raise


async def _is_set(event: asyncio.Event, timeout: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()


async def _wait(session: Session, slot: Slot, timeout: float | None) -> None:
    if slot.result:
        return
    arrived, wake = signal()
    replies, waiter = session.replies, Waiter(wake)
    if not replies.add_waiter(slot, waiter):
        return
    timer = None if timeout is None else arrived.get_loop().call_later(timeout, end, arrived)
    try:
        if session.must_follow(slot):
            await asyncio.to_thread(session.follow, slot)
        if not slot.result:
            await arrived
    finally:
        replies.remove_waiter(slot, waiter)
        if timer:
            timer.cancel()
    if not slot.result:
        raise waiter.error or timed_out(slot, timeout)
