"""Standard error and output, written so that a reader who stops does not stop the writer."""

import io
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_MAX_BYTES = 2**20
_THREAD = "jitney-log-stream"
_STALL_S = 2.0
"""A reader that takes nothing for this long has stopped."""

log_streams: dict[str, "LogStream"] = {}
"""This process's "stdout" and "stderr", once `logs.start_logs` has been called."""


class LogStream(io.RawIOBase):
    """A file descriptor that a thread writes to, behind a bounded buffer. `write` never waits.

    Lines that do not fit are dropped and counted. Once the reader has caught up, `on_dropped` is
    told how many. A regular file has no reader to wait for, and is written to at once.
    """

    def __init__(self, fd: int, on_dropped: Callable[[int], object]) -> None:
        self._fd = fd
        self._on_dropped = on_dropped
        self._is_file = stat.S_ISREG(os.fstat(fd).st_mode)
        self._changed = threading.Condition()
        self._pending: deque[bytes] = deque()
        self._size = self._told = 0
        self._moved_at = 0.0
        self._relay: tuple[int, threading.Thread] | None = None
        self.dropped = 0
        if not self._is_file:
            threading.Thread(target=self._drain, name=_THREAD, daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, data: Any) -> int:
        text = bytes(data)
        with self._changed:
            if self._is_file:
                self._send(text)
            elif self._size >= _MAX_BYTES and not self._is_notice():
                self.dropped += text.count(b"\n")
            elif text:
                if not self._pending:
                    self._moved_at = time.monotonic()
                self._pending.append(text)
                self._size += len(text)
                self._changed.notify_all()
        return len(text)

    def for_children(self) -> int:
        """The descriptor that child processes should write to. A terminal stays a terminal."""
        if self._is_file or self.isatty():
            return self._fd
        if not self._relay:
            source, sink = os.pipe()
            thread = threading.Thread(target=self._copy, args=(source,), daemon=True)
            thread.start()
            self._relay = sink, thread
        return self._relay[0]

    def finish(self) -> None:
        """Before exiting: wait for all to be written, unless the reader has stopped."""
        if self._relay:
            (sink, thread), self._relay = self._relay, None
            os.close(sink)
            thread.join(_STALL_S)
        self._wait_for(size=0)

    def _is_notice(self) -> bool:
        """Whether this write is another stream's notice of dropped lines. Those get extra room."""
        return threading.current_thread().name == _THREAD and self._size < 2 * _MAX_BYTES

    def _copy(self, source: int) -> None:
        # Children go at the pace of a slow reader, and leave half the buffer to this process.
        begun = b""
        while data := os.read(source, 2**16):
            text = begun + data
            # The start of a line waits briefly for its end. A progress bar has none.
            end = text.rfind(b"\n") + 1
            if not (0 < len(text) - end < select.PIPE_BUF and _has_more(source)):
                end = len(text)
            self._wait_for(_MAX_BYTES // 2)
            self.write(text[:end])
            begun = text[end:]
        self.write(begun)

    def _wait_for(self, size: int) -> None:
        with self._changed:
            while self._size > size and (left := self._moved_at + _STALL_S - time.monotonic()) > 0:
                self._changed.wait(left)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
                text = self._join_first()
            if self._send(text) and len(self._pending) == 1 and self.dropped > self._told:
                if not text.endswith(b"\n"):
                    self._send(b"\n")  # The rest of that line may have been dropped.
                untold = self.dropped - self._told
                self._told += untold
                self._on_dropped(untold)
            with self._changed:
                self._size -= len(self._pending.popleft())
                self._changed.notify_all()

    def _join_first(self) -> bytes:
        """Make one text of the first that fit one write, since each write gives up the GIL."""
        texts = [self._pending.popleft()]
        room = select.PIPE_BUF - len(texts[0])
        while self._pending and (room := room - len(self._pending[0])) >= 0:
            texts.append(self._pending.popleft())
        self._pending.appendleft(b"".join(texts))
        return self._pending[0]

    def _send(self, text: bytes) -> bool:
        try:
            while text:
                # Whole lines, in writes so small that no other writer can cut into them.
                end = text.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
                try:
                    text = text[os.write(self._fd, text[:end]) :]
                    self._moved_at = time.monotonic()
                except BlockingIOError:  # Another process has set O_NONBLOCK.
                    select.select([], [self._fd], [])
        except OSError:
            with self._changed:
                self.dropped += text.count(b"\n")
        return not text


def _has_more(source: int) -> bool:
    waiting = select.poll()
    waiting.register(source, select.POLLIN)
    return bool(waiting.poll(50))
