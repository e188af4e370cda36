"""Takes results out of the streams in which they wait for delivery. See lua/lib/deliveries.lua."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..keys import Keys
from ..producer import FINAL
from ..redis.calls import Argument, Call, command
from ..redis.connection import Connection
from ..redis.scripts import script
from ..wire import read_private_replies

_BLOCK_MS = 200
_LAST_PAGES, _LAST_S = 100, 5.0
"""The rest is delivered until both are spent, since a page may hold one large result."""


class Reply(NamedTuple):
    """One task's result, as it was read from a stream for delivery."""

    entry_id: bytes
    id: bytes
    fields: dict[str, str]
    output: bytes
    request: bytes | None
    """A Celery task's. None once its links have been sent, and for a retried dead letter. Empty if
    it did not fit the page, and must be read apart."""


class Page(NamedTuple):
    """Results of one stream, which stay pending until they are acknowledged."""

    stream: bytes = b""
    """Its reply name. Empty if no stream was due."""
    cursor: bytes = b""
    more: bool = False
    entry_ids: Sequence[bytes] = ()
    replies: Sequence[Reply] = ()
    due_in_s: float = 0.0


class Collector:
    """Hands pages of one queue's results to a function, which delivers and acknowledges them.

    It reads one `stream`, or else all those for other queues, in turn. What it leaves pending goes
    to any collector after its lease, so a result may come twice, but is never lost.
    """

    def __init__(
        self, connection: Connection, keys: Keys, name: str, lease_s: float, stream: bytes = b""
    ) -> None:
        self._connection, self._keys, self._stream = connection, keys, stream
        self._lease = f"{name} {secrets.token_hex(4)}", round(lease_s * 1000)
        self._cursor = b""
        """Empty while there may be more to collect."""
        self._interrupted = False

    def deliver_page(self, deliver: Callable[[Page], None], wait: bool = False) -> Page:
        """With `wait`, a stream that had nothing more is first watched for a moment."""
        cursor, self._cursor = self._cursor, b""
        again, self._interrupted = self._interrupted, True
        calls = [self._wait(cursor)] if wait and cursor else []
        page: Page = self._connection.pipeline([*calls, self.collect(again)])[-1]
        if page.entry_ids or (page.stream and not self._stream):
            deliver(page)
        self._interrupted = again and page.more
        self._cursor = b"" if page.more else page.cursor
        return page

    def deliver_rest(self, deliver: Callable[[Page], None]) -> float:
        """Deliver all that is due, within bounds. Returns the seconds until more is."""
        pages, end_at = 0, time.monotonic() + _LAST_S
        while pages < _LAST_PAGES or time.monotonic() < end_at:
            page, pages = self.deliver_page(deliver), pages + 1
            if not (page.more if self._stream else page.stream):
                return page.due_in_s
        return 0.0

    def collect(self, own_again: bool = False) -> Call[Page]:
        args = self._stream, *self._lease, int(own_again)
        return script("delivery/collect", self._keys, args, _page)

    def acknowledge(
        self,
        stream: bytes,
        entry_ids: Sequence[bytes],
        requests: Sequence[bytes] = (),
        queue: str = "",
        pause_s: float = 0,
    ) -> None:
        """`requests` are tasks' ids. The rest of a stream for a `queue` is due after `pause_s`."""
        args: list[Argument] = [stream, queue, round(pause_s * 1000), len(entry_ids)]
        self._connection.call(
            script("delivery/acknowledge", self._keys, [*args, *entry_ids, *requests])
        )

    def _wait(self, cursor: bytes) -> Call[Any]:
        streams = ("STREAMS", self._keys.results(self._stream.decode()), cursor)
        return command("XREAD", "COUNT", 1, "BLOCK", _BLOCK_MS, *streams, blocks_s=_BLOCK_MS / 1000)


def _page(reply: list[Any]) -> Page:
    if len(reply) == 1:
        return Page(due_in_s=math.inf if reply[0] < 0 else reply[0] / 1000)
    stream, cursor, more, entries = reply
    replies = []
    for entry_id, flat, requests in entries:
        fields, outputs = read_private_replies(flat)
        if fields["status"] in FINAL:
            tasks = zip(outputs, requests, strict=True)
            replies += [Reply(entry_id, id_, fields, out, request) for (id_, out), request in tasks]
    return Page(stream, cursor, bool(more), [entry[0] for entry in entries], replies)
