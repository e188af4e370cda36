"""What an operator does to the tasks of a queue that have not ended: list them, and purge them.

Each works a page at a time, and goes no further than the tasks that were there when it began.
"""

import heapq
import re
import time
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from ...base.errors import JitneyError
from ...base.options import Options, as_bytes, decode_options
from ...base.values import codec
from .. import inbox, producer
from ..entries import ids_of
from ..inbox import InboxPage, Sent
from ..outboxes import messages
from ..outboxes.messages import Message, Outbox
from ..payloads import Payloads
from ..redis.calls import command, pages, scan_all
from ..redis.scripts import script
from .session import AdminSession

_INDEXES = {
    "": ("running", "waiting", "delayed"),
    "waiting": ("running", "waiting", "delayed"),
    "running": ("running",),
    "delayed": ("delayed",),
}
"""Where the tasks of each status can be. A dead worker's are waiting, as are those that are due."""
_HELD_KINDS = ("stage", "notice", "result", "celery")
_REFUSALS = {
    b"served": "a worker serves it; stop its workers first",
    b"tasks": "tasks keep coming; stop its producers first",
    b"outboxes": "it has results or cancels for a queue that cannot be reached; try again later",
}


class ListedTask(NamedTuple):
    """A task that has not ended, or a result that is held in an outbox."""

    id: bytes
    status: str
    tenant: bytes
    priority: str
    since_ms: int
    age_s: float | None
    """None for a Celery message, which does not say when it was sent."""
    codec: str
    input: bytes | None
    """None unless it was asked for. For a held result, this is its output."""
    held_for: str = ""
    """The queue that a held result waits for, or "celery"."""


class UnendedTasks(AdminSession):
    """The tasks in one queue's inbox, its entries and its outboxes.

    Where a method takes a `tenant`, None stands for all, and b"" for the tasks that have none.
    """

    def oldest_first(
        self, tenant: bytes | None = None, status: str = "", with_inputs: bool = False
    ) -> Iterator[ListedTask]:
        """A task that moves on while the pages are read may be missed, or listed twice."""
        now_ms = self._now_us() // 1000  # All ages are of one moment, so they are in order.
        lists = [self._entries(i, tenant, status, with_inputs) for i in _INDEXES.get(status, ())]
        if status in ("", "waiting", "delayed"):
            lists.append(self._inbox(tenant, status))
        if status in ("", "held"):
            held = self.outboxes(_HELD_KINDS, tenant)
            lists += (self._held(outbox, with_inputs) for outbox in held)
        for task in heapq.merge(*lists, key=attrgetter("since_ms")):
            age_s = max(0, now_ms - task.since_ms) / 1000
            yield task._replace(age_s=age_s, input=task.input if with_inputs else None)

    def options(self, task_id: bytes) -> dict[str, Any] | None:
        """None once the task has ended, since Redis then keeps only its result."""
        unended = self._call(producer.describe(self._keys, task_id))
        return shown_options(unended.options) if unended else None

    def cancel_unstarted(self, tenant: bytes | None = None) -> int:
        """Cancel the tasks that have not started, and the running ones that have a stage to come.

        Like the two methods below, it returns how many they were.
        """
        purged_before, count = self._total("purged"), self._purge_inbox(tenant)
        marked: list[producer.Range] = []
        # In the order in which tasks move, so that none slips behind the purge.
        for index in ("delayed", "waiting", "running"):
            for cancelled, ranges in self._pages("admin/purge", index, tenant):
                count += cancelled
                marked += (producer.Range(name.decode(), *rest) for name, *rest in ranges)
        still_held = self._await_recalls(marked)
        # One that is handed back between these two calls is among both.
        recalled = still_held + self._total("purged") - purged_before
        return count + min(recalled, sum(one.count for one in marked))

    def cancel_chains(self, tenant: bytes | None = None) -> int:
        """Cancel the chains that began here and have gone on, or that wait here to go on."""
        count = self.drop_held("stage", tenant)
        return count + sum(ended for ended, _ in self._pages("admin/purge", "forwarded", tenant))

    def drop_held(self, kind: str, tenant: bytes | None = None, destination: str = "") -> int:
        """Empty the outboxes of the kind "notice" or "stage", for one queue or else for all.

        A chain whose next stage is dropped ends as cancelled.
        """
        through, count = max(self._now_us(), self._total("ticket")), 0
        for outbox in self.outboxes((kind,), tenant, destination):
            has_more = True
            while has_more:
                dropped, has_more = self._call(messages.purge(self._keys, outbox, through))
                count += dropped
        return count

    def count_chains(self, tenant: bytes | None = None) -> int:
        """How many `cancel_chains` would cancel."""
        held = (one for box in self.outboxes(("stage",), tenant) for one in self._messages(box))
        passing = sum(message.length for message in held if message.route.origin)
        return passing + sum(1 for _ in self._entries("forwarded", tenant, "", False))

    def count_held(self, kind: str, tenant: bytes | None = None, destination: str = "") -> int:
        """How many `drop_held` would drop."""
        outboxes = self.outboxes((kind,), tenant, destination)
        return sum(message.length for outbox in outboxes for message in self._messages(outbox))

    def outboxes(
        self, kinds: tuple[str, ...], tenant: bytes | None = None, destination: str = ""
    ) -> list[Outbox]:
        return [
            one
            for one in messages.all_outboxes(self._keys, self._call)
            if one.kind in kinds and tenant in (None, one.tenant) and destination in ("", one.queue)
        ]

    def delete_queue(self) -> None:
        """Delete every key of the queue. It must have been purged, and have no live worker."""
        keys = self._keys
        last = [keys.state.encode(), keys.inbox.encode()]  # While these are there, the queue is.
        options = "MATCH", re.sub(r"([*?[\]\\])", r"\\\1", keys.prefix) + "*", "COUNT", 1000
        for found in scan_all(lambda at: self._call(command("SCAN", at, *options))):
            for page in pages([key for key in found if key not in last], len):
                self._delete(*page)
        self._delete(*last)

    def _await_recalls(self, ranges: list[producer.Range]) -> int:
        """Give workers a moment to let go of purged tasks. Returns how many are left."""
        give_up_at, still_held = time.monotonic() + producer.RECALL_WAIT_S, 0
        for page in pages(ranges, lambda _: 0):
            ask = producer.still_held(self._keys, page)
            while (count := self._call(ask)) and time.monotonic() < give_up_at:
                time.sleep(producer.RECALL_POLL_S)
            still_held += count
        return still_held

    def _entries(
        self, index: str, tenant: bytes | None, status: str, with_inputs: bool
    ) -> Iterator[ListedTask]:
        args = {"wanted": status, "with_inputs": with_inputs}
        for ranges in self._pages("admin/list", index, tenant, args):
            for name, first, found, since_ms, options, chosen, offsets, data in ranges:
                inputs, shown = Payloads(offsets, data).items(), (decode_options(options), since_ms)
                for task_id, payload in zip(
                    ids_of(name, first, len(inputs), chosen), inputs, strict=True
                ):
                    yield _listed(task_id, found.decode(), *shown, payload)

    def _inbox(self, tenant: bytes | None, wanted: str) -> Iterator[ListedTask]:
        for page, sent in self._inbox_pages(tenant):
            for _, task, _ in sent:
                sent_ms, options = task.times.sent_ms, task.options
                status = "delayed" if sent_ms + 1000 * options.delay > page.now_ms else "waiting"
                if wanted in ("", status):
                    yield _listed(task.id, status, options, sent_ms, task.input)

    def _held(self, outbox: Outbox, with_outputs: bool) -> Iterator[ListedTask]:
        for message in self._messages(outbox, with_outputs):
            encoding = message.fields().get("codec", "")
            options = msgspec.structs.replace(message.options, codec=encoding)
            for task_id, output in zip(message.ids, message.outputs.items(), strict=True):
                listed = _listed(task_id, "held", options, message.serial // 1000, output)
                yield listed._replace(held_for=outbox.queue or outbox.kind)

    def _messages(self, outbox: Outbox, with_outputs: bool = False) -> Iterator[Message]:
        index = 0
        while page := self._call(messages.read(self._keys, outbox, index, with_outputs)):
            index += len(page)
            yield from page

    def _purge_inbox(self, tenant: bytes | None) -> int:
        count = 0
        for page, sent in self._inbox_pages(tenant):
            while sent:
                calls = inbox.admit(self._keys, page, sent, cancel=True)
                answers = [self._call(call) for call in calls]
                count += sum(filter(None, answers))
                if None not in answers:
                    break
                # A worker has admitted some since they were read, so see which are left.
                first, last = page.sent[0].inbox_id, page.sent[-1].inbox_id
                page, sent = self._inbox_page(tenant, _before(first), last)
        return count

    def _inbox_pages(self, tenant: bytes | None) -> Iterator[tuple[InboxPage, list[Sent]]]:
        newest = self._call(command("XREVRANGE", self._keys.inbox, "+", "-", "COUNT", 1))
        after, last = "0-0", newest[0][0].decode() if newest else "0-0"
        while after != last:
            page, sent = self._inbox_page(tenant, after, last)
            after = page.sent[-1].inbox_id if page.sent else last
            yield page, sent

    def _inbox_page(
        self, tenant: bytes | None, after: str, last: str
    ) -> tuple[InboxPage, list[Sent]]:
        """A page, and the tenant's tasks in it."""
        page = self._call(inbox.read(self._keys, after=after, last=last))
        assert page
        return page, [
            one for one in page.sent if tenant in (None, as_bytes(one.task.options.tenant))
        ]

    def _pages(
        self, name: str, index: str, tenant: bytes | None, more: dict[str, Any] | None = None
    ) -> Iterator[Any]:
        """The answers of a script that uses lua/lib/paging.lua, up to the end of an index."""
        after, last = b"0", b""
        while after != last:
            args: dict[str, Any] = {"status": index, "after": after.decode(), "last": last.decode()}
            args |= {"has_tenant": tenant is not None} | (more or {})
            reply: list[Any] = self._call(script(name, self._keys, args, [tenant or b""]))
            after, last, answer = reply
            yield answer

    def _delete(self, *keys: bytes) -> None:
        refusal: bytes | None = self._call(script("admin/delete", self._keys, None, keys))
        if refusal:
            raise JitneyError(f"the queue {self._keys.queue!r} stays: {_REFUSALS[refusal]}")

    def _now_us(self) -> int:
        seconds, microseconds = self._call(command("TIME"))
        return int(seconds) * 10**6 + int(microseconds)

    def _total(self, name: str) -> int:
        return int(self._call(command("HGET", self._keys.state, name)) or 0)


def shown_options(options: Options) -> dict[str, Any]:
    """The options that were given, and those that are always worth knowing."""
    always = {name: getattr(options, name) for name in ("priority", "tenant", "size", "stream")}
    return dict(sorted((options.given() | always | {"codec": codec.label(options.codec)}).items()))


def _listed(
    task_id: bytes, status: str, options: Options, since_ms: int, payload: bytes
) -> ListedTask:
    tenant = as_bytes(options.tenant)
    return ListedTask(
        task_id, status, tenant, options.priority, since_ms, 0, options.codec, payload
    )


def _before(entry_id: str) -> str:
    """The stream id just before one."""
    ms, sequence = map(int, entry_id.split("-"))
    return f"{ms}-{sequence - 1}" if sequence else f"{ms - 1}-{2**64 - 1}"
