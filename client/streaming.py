"""How a streaming task's chunks get from Redis to a caller."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..base.errors import JitneyError, StreamRestarted, TaskNotFound
from ..base.values import codec
from ..broker.results import FINAL, Result
from .core.session import Session
from .core.tracked import TrackedTask
from .waiting import Wait

_LOOK_AGAIN_S = 2.0
_MAX_PUSHED_BYTES = 2**20
_CHUNK_OVERHEAD = 512
"""About what a pushed chunk takes in memory besides its data."""


class NotStreaming(JitneyError):
    """The task has no chunks to read."""


class Place(NamedTuple):
    """How far a reader has got: `seq` chunks into the attempt that followed `epoch` restarts."""

    epoch: int = 0
    seq: int = 0


START = Place()


class ChunkReader:
    """Gives one caller every chunk of a task once and in order, from wherever it begins.

    Chunks are pushed through the client's reply stream. If what is pushed is not the next chunk,
    or nothing comes for a while, the task's log in Redis is read instead. So a caller who falls
    behind loses nothing when chunks that do not fit its buffer are dropped.
    """

    def __init__(
        self,
        session: Session,
        task: TrackedTask,
        after: Place = START,
        timeout: float | None = None,
    ) -> None:
        self._session = session
        self._reader = session.reader
        self._tracked = task
        self._has_news = session.driver.signal()
        self._wait = Wait(session, timeout)
        self._pushed: deque[Result] = deque()
        # The reader that pushes writes only the first, and the caller only the second.
        self._bytes_pushed = self._bytes_taken = 0
        self._missed = self._end_was_pushed = self._has_log = False
        self._epoch, self._seq = after
        self.ready: deque[Any] = deque()
        self._must_fetch = self._is_behind = True
        self._ended = False
        self._reader.add_listener(task.id, self._push)

    @property
    def place(self) -> Place:
        """Just after the last chunk that was taken from `ready`."""
        return Place(self._epoch, self._seq - len(self.ready))

    async def fill(self, fetch: Callable[[], Awaitable[None]] | None = None) -> bool:
        """Wait until a chunk is `ready`. Returns False if there will be no more."""
        while not (self.ready or self._ended):
            if self._must_fetch or not await self._await_news():
                await (fetch or self.fetch)()
            else:
                self._take_pushed()
        return bool(self.ready)

    def close(self) -> None:
        self._reader.remove_listener(self._tracked.id, self._push)

    async def _await_news(self) -> bool:
        has_news = await self._has_news.wait(self._wait.left_s(_LOOK_AGAIN_S))
        self._has_news = self._session.driver.signal()
        return has_news or bool(self._pushed)

    def _take_pushed(self) -> None:
        if self._missed:
            self._missed, self._must_fetch = False, True
            self._is_behind = True
        self._must_fetch |= self._end_was_pushed
        for _ in range(len(self._pushed)):
            fields, data = self._pushed.popleft()
            self._bytes_taken += len(data) + _CHUNK_OVERHEAD
            place = (int(fields.get("epoch", -1)), int(fields.get("seq", -1)))
            if place == (self._epoch, self._seq):
                self._accept([data], fields["codec"])
            elif place > (self._epoch, self._seq):
                self._must_fetch = self._is_behind = True

    async def fetch(self) -> None:
        """Read the log. Call it only when `ready` is empty."""
        page = await self._session.read_chunks(self._tracked, self._epoch, self._seq)
        name = self._tracked.name
        if page is None and self._has_log:
            await self._end_without_log()
            return
        if page is None:
            raise NotStreaming(
                f"the task {name!r} was not submitted with stream=True, or its chunks were freed"
            )
        if page.epoch != self._epoch and self._seq:
            raise StreamRestarted(
                f"the task {name!r} started over; discard its chunks so far, "
                "and call stream() again"
            )
        self._epoch = page.epoch
        self._accept(page.chunks, page.codec)
        self._has_log, self._must_fetch, self._is_behind = True, page.more, page.more
        self._ended = page.after_end and not page.more
        if not (self.ready or self._ended or self._must_fetch):
            await self._wait.check(f"the task {name!r} has no next chunk", self._tracked.id)

    async def _end_without_log(self) -> None:
        """The task's result_ttl has run out, or it was forgotten. Only what was pushed is left."""
        await self._session.drain()
        self._take_pushed()
        self._ended, self._must_fetch = self._end_was_pushed and not self._is_behind, True
        if not (self._ended or self.ready):
            raise TaskNotFound(
                f"the chunks of the task {self._tracked.name!r} were freed before all were read; "
                "give it a longer result_ttl"
            )

    def _accept(self, chunks: list[bytes], codec_name: str) -> None:
        self.ready.extend(codec.decode(data, codec_name) for data in chunks)
        self._seq += len(chunks)
        if chunks:
            self._wait.restart()

    def _push(self, result: Result) -> None:
        fields, data = result
        pushed = self._bytes_pushed + len(data) + _CHUNK_OVERHEAD
        if fields["status"] == "chunk" and pushed - self._bytes_taken <= _MAX_PUSHED_BYTES:
            self._bytes_pushed = pushed
            self._pushed.append(result)
        elif fields["status"] in FINAL:
            self._end_was_pushed = True
        else:
            self._missed = True
        self._has_news.set()
