"""A keep-alive HTTP client that does next to nothing, so that a server is measured and not it.

It shares the cores with the server, so whatever it spends is taken from the server's figure.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httptools
import msgspec
import uvloop

from ..job import WINDOW
from .base import AsyncClient, Client


class _HungUp(ConnectionError):
    """The server closed the connection without an answer."""


class _Connection(asyncio.Protocol):
    """One request at a time. httptools calls the `on_` methods."""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._answer = asyncio.get_running_loop().create_future()
        self._answer.cancel()  # Nothing has been asked yet.
        self._body = b""

    def request(self, message: bytes) -> asyncio.Future[bytes]:
        if self._transport.is_closing():
            raise _HungUp
        self._answer, self._body = asyncio.get_running_loop().create_future(), b""
        self._transport.write(message)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) == 200:
            self._answer.set_result(self._body)
        else:
            self._answer.set_exception(ConnectionError(f"status {status}: {self._body!r}"))

    def connection_lost(self, error: Exception | None) -> None:
        if not self._answer.done():
            self._answer.set_exception(_HungUp(error))


@contextmanager
def http_client(
    port: int,
    path: str,
    content_type: str,
    encode: Callable[[Any], bytes],
    decode: Callable[[bytes], Any] = msgspec.msgpack.decode,
    connections: int = WINDOW,
) -> Iterator[Client]:
    """A client with a window of connections, all open before anything is timed."""
    head = (
        f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n"
        f"content-type: {content_type}\r\ncontent-length: %d\r\n\r\n%b"
    ).encode()
    idle: asyncio.LifoQueue[_Connection] = asyncio.LifoQueue()

    async def new_connection() -> _Connection:
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_Connection, "127.0.0.1", port))[1]

    async def connect() -> None:
        while idle.qsize() < connections:
            try:
                idle.put_nowait(await new_connection())
            except ConnectionRefusedError:
                await asyncio.sleep(0.1)

    async def call(value: Any) -> Any:
        connection, body = await idle.get(), encode(value)
        message = head % (len(body), body)
        try:
            answer = await connection.request(message)
        except _HungUp:  # A server closes a connection that has been idle, as between turns.
            connection = await new_connection()
            answer = await connection.request(message)
        idle.put_nowait(connection)
        return decode(answer)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(connect())
        yield AsyncClient(runner, call, connections)
