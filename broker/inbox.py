"""The public inbox: reading what was sent with a plain XADD, and admitting it as entries."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ..base.errors import TaskRejected
from ..base.options import Options, as_bytes, as_text, check_length, read_options
from . import entries
from .entries import DEFAULT_REPLY, NewEntry, NewTask, Times
from .keys import Keys
from .redis.calls import Call
from .redis.scripts import script

USUAL_PAGE, _MAX_PAGE = 256, 2048
_WIRE_DEFAULTS = Options(codec="json")
_FOR_REFUSALS = (b"reply_to", b"notify", b"tenant")
"""The options that a faulty task keeps if they are valid, so that its refusal finds its way."""


class Sent(NamedTuple):
    """One entry of the inbox."""

    inbox_id: str
    task: NewTask
    fault: str
    """Why it must be refused, if it must."""


class InboxPage(NamedTuple):
    """The inbox's next entries. Admitting them fails if another reader was quicker."""

    number: int
    now_ms: int
    length: int
    """How many entries the whole inbox has."""
    sent: list[Sent]


def read(
    keys: Keys, count: int = USUAL_PAGE, reader: str = "", after: str = "0-0", last: str = "+"
) -> Call[InboxPage | None]:
    """Read a page of the inbox.

    Workers name themselves as `reader`, and then take turns. The answer is None while it is another
    worker's turn.
    """
    args = {"count": min(count, _MAX_PAGE), "reader": reader or None, "after": after, "last": last}
    return script("worker/read_inbox", keys, args, parse=_page)


def admit(
    keys: Keys, page: InboxPage, sent: Sequence[Sent], cancel: bool = False
) -> Iterator[Call[int | None]]:
    """Admit some of a page, or with `cancel`, end them as cancelled.

    An answer is how many tasks were new, or None if the page must be read again.
    """
    made = list(_entries(sent))
    inbox_ids = {entry.name: ids for entry, ids in made}
    number = page.number
    for some in entries.calls_of(entry for entry, _ in made):
        # It is random, so that no call can follow on from one that another reader has made.
        next_number = secrets.randbits(48)
        args: dict[str, Any] = {"page": number, "next_page": next_number, "cancel": cancel}
        args["entries"] = [entry.header() for entry in some]
        args["inbox_ids"] = [inbox_id for entry in some for inbox_id in inbox_ids[entry.name]]
        yield script("worker/admit_inbox", keys, args, entries.blobs_of(some))
        number = next_number


async def admit_all(
    pipeline: Callable[[Sequence[Call[Any]]], Awaitable[list[Any]]], keys: Keys
) -> AsyncGenerator[None, None]:
    """Admit a page for each step, until the entries that were there at the start have gone.

    It takes one step even if the inbox is empty, since a worker may just have emptied it.
    """
    left = None
    while left is None or left > 0:
        (page,) = await pipeline([read(keys)])
        if not (page and page.sent):
            left = 0
        elif None not in await pipeline([*admit(keys, page, page.sent)]):
            left = min(page.length, left or page.length) - len(page.sent)
        yield


def _entries(sent: Sequence[Sent]) -> Iterator[tuple[NewEntry, list[str]]]:
    """Group a page into entries. A faulty task gets one of its own, in its place in the order."""
    names, start = entries.new_names(), 0
    for stop in [at for at, one in enumerate(sent) if one.fault] + [len(sent)]:
        sound = sent[start:stop]
        for entry, indexes in entries.group([one.task for one in sound], names):
            yield entry, [sound[index].inbox_id for index in indexes]
        for faulty in sent[stop : stop + 1]:
            ((entry, _),) = entries.group([faulty.task], names)
            entry.more = {"fault": faulty.fault}
            yield entry, [faulty.inbox_id]
        start = stop + 1


def _page(reply: list[Any] | None) -> InboxPage | None:
    if reply is None:
        return None
    number, now_ms, length, found = reply
    return InboxPage(number, now_ms, length, [_sent(id_, flat, now_ms) for id_, flat in found])


def _sent(inbox_id: bytes, flat: list[bytes], now_ms: int) -> Sent:
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    payload, task_id = fields.pop(b"input", None), fields.pop(b"id", b"") or inbox_id
    times = Times(max(1, min(now_ms, int(inbox_id.partition(b"-")[0]))))
    try:
        options, replies = _read_options(*fields.items())
        if len(task_id) > 256:
            check_length("id", as_text(task_id))
        if len(set(flat[::2])) < len(flat) // 2:
            twice = next(name for name in flat[::2] if flat[::2].count(name) > 1)
            raise TaskRejected(f"the field {twice.decode()} is given twice")
        if payload is None:
            raise TaskRejected("the field input is missing")
    except TaskRejected as error:
        options, replies = _read_options(*_valid_for_refusal(fields))
        task_id = task_id if len(task_id) <= 1024 else inbox_id
        task = NewTask(options, payload or b"", task_id, replies, times=times)
        return Sent(inbox_id.decode(), task, str(error))
    return Sent(inbox_id.decode(), NewTask(options, payload, task_id, replies, times=times), "")


@lru_cache(maxsize=256)
def _read_options(*fields: tuple[bytes, bytes]) -> tuple[Options, bytes]:
    options = read_options(((as_text(n), as_text(text)) for n, text in fields), _WIRE_DEFAULTS)
    return options, as_bytes(options.reply_to) or DEFAULT_REPLY


def _valid_for_refusal(fields: dict[bytes, bytes]) -> Iterator[tuple[bytes, bytes]]:
    for name in _FOR_REFUSALS:
        with suppress(KeyError, TaskRejected):
            _read_options((name, fields[name]))
            yield name, fields[name]
