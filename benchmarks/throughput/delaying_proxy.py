"""A TCP proxy on loopback that makes Redis seem far away.

Each direction is read without pause, and each piece is passed on half a round trip after it came.
So any number of pieces may be on their way at once, and the delay does not limit throughput.
"""

import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from urllib.parse import urlsplit

_HOST = "127.0.0.1"

_Pieces = SimpleQueue[tuple[float, bytes]]
"""Each piece with the time when it is due. An empty one ends the stream."""


@contextmanager
def delayed(url: str, round_trip_ms: float) -> Iterator[str]:
    """Run a proxy for the local server at `url` in a process of its own, and yield its URL."""
    with socket.create_server((_HOST, 0)) as listener:
        arguments = (listener, urlsplit(url).port, round_trip_ms / 2000)
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        process.start()
        port = listener.getsockname()[1]
    try:
        yield f"redis://{_HOST}:{port}/0"
    finally:
        process.kill()
        process.join()


def _serve(listener: socket.socket, port: int, delay_s: float) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_connect, args=(client, port, delay_s)).start()


def _connect(client: socket.socket, port: int, delay_s: float) -> None:
    with client, socket.create_connection((_HOST, port)) as server:
        threads = []
        for source, sink in ((client, server), (server, client)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pieces: _Pieces = SimpleQueue()
            threads.append(threading.Thread(target=_read, args=(source, pieces, delay_s)))
            threads.append(threading.Thread(target=_write, args=(pieces, sink)))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _read(source: socket.socket, pieces: _Pieces, delay_s: float) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            pieces.put((time.monotonic() + delay_s, data))
    pieces.put((time.monotonic() + delay_s, b""))


def _write(pieces: _Pieces, sink: socket.socket) -> None:
    with suppress(OSError):
        while True:
            due, data = pieces.get()
            if (wait_s := due - time.monotonic()) > 0:
                time.sleep(wait_s)
            if not data:
                sink.shutdown(socket.SHUT_WR)
                return
            sink.sendall(data)
