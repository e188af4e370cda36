"""All that a client does, as blocking calls. Only waiting differs between its two faces.

After a fork, the child drops the parent's connections and reply stream and makes its own.
"""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from ..base.errors import BrokerUnavailable, QueueFull, TaskRejected
from ..broker import producer
from ..broker.keys import Keys
from ..broker.link import Link
from ..broker.scripts import MOST_TASKS, pages
from ..config import ClientSettings, load_client
from .encoding import encode_id, encode_input, encode_inputs, ids_after, random_stem, wire_options
from .replies import Replies, not_found
from .sending import Rider, Sender
from .slot import Slot

_RECALL_WAIT_S = 1.0


class Session:
    def __init__(self, queue: str, where: ClientSettings | str | None) -> None:
        try:
            self.keys = Keys(queue)
        except ValueError as error:
            raise InvalidName(str(error)) from None
        self._settings = where if isinstance(where, ClientSettings) else load_client(where)
        self._connect()
        _SESSIONS.add(self)

    def _connect(self) -> None:
        self._link = Link(self._settings.redis_url, self.keys.queue)
        self.replies = Replies(self.keys, self._settings)
        self._sender = Sender(self.keys, self._link, self._settings)
        self._ids = ids_after(random_stem())
        # The threads must not keep a forgotten client alive, nor outlive it.
        self._end_threads = weakref.finalize(self, _end_threads, self.replies, self._sender)

    def _after_fork(self) -> None:
        if self._end_threads.detach():
            self._connect()

    def close(self) -> None:
        self._end_threads()
        self._link.close()

    def submit(
        self,
        value: object,
        options: Mapping[str, object],
        wake: Callable[[], object],
        may_block: bool,
        fresh_id: bytes = b"",
    ) -> tuple[Slot, Rider]:
        """Send one task, and have `wake` called once the rider tells how that went."""
        task_id = options.get("id")
        wire, payload = wire_options({**options, "id": None}), encode_input(value)
        if task_id is None or task_id == "":
            slot = Slot(fresh_id or next(self._ids), self.replies.name)
            self.replies.expect([slot])
        else:
            # A chosen id may name a task that has ended, so its result is looked up when wanted.
            slot = Slot(encode_id(task_id))
        rider = Rider(slot.reply, wire, slot.id, payload, wake)
        self._sender.send(rider, may_block)
        return slot, rider

    def submit_all(
        self,
        values: Sequence[object],
        options: producer.WireOptions,
        ids: Iterator[bytes] | None = None,
        keep_part: bool = False,
    ) -> list[Slot | TaskRejected]:
        """One slot or refusal for each value. Any `ids` must never have been used.

        With `keep_part`, an outage after the first trip only refuses the unsent values.
        """
        reply, payloads = self.replies.name, encode_inputs(values)
        slots = [Slot(task_id, reply) for task_id in islice(ids or self._ids, len(values))]
        self.replies.expect(slots)
        outcomes: list[Slot | TaskRejected] = list(slots)
        places, tasks = [], []
        for index, payload in enumerate(payloads):
            if isinstance(payload, bytes):
                places.append(index)
                tasks.append((slots[index].id, payload))
            else:
                outcomes[index] = payload
        sent = 0
        for page in pages(tasks, lambda task: len(task[1])):
            try:
                (refused,) = self._sender.admit([producer.Admission(reply, options, page)])
            except BrokerUnavailable:
                if not (sent and keep_part):
                    raise
                for index in places[sent + len(page) :]:
                    outcomes[index] = QueueFull(
                        "Redis failed before it was sent", "redis_unavailable"
                    )
                break
            for position, refusal in refused.items():
                outcomes[places[sent + position]] = refusal
            sent += len(page)
        return outcomes

    def must_follow(self, slot: Slot) -> bool:
        """Whether Redis has yet to be told to send this result here."""
        return slot.reply != self.replies.name

    def follow(self, slot: Slot) -> None:
        self._look_up(slot, self.replies.name)
        slot.reply = self.replies.name

    def read_chunks(
        self, slot: Slot, epoch: int, seq: int, patient: bool
    ) -> producer.ChunkPage | None:
        """A page of the task's log. From here on, its chunks are also sent to this client."""
        self.replies.check_open()
        patience_s = self._settings.redis_outage_s if patient else self._settings.redis_retry_s
        self._look_up(slot, self.replies.name, patience_s)
        ended = slot.result is not None
        page = self._link.call(producer.read_chunks(self.keys, slot.id, epoch, seq), patience_s)
        return page and page._replace(after_end=ended)

    def status(self, slot: Slot) -> str:
        return slot.result[0]["status"] if slot.result else self._look_up(slot, "")

    def statuses(self, slots: Sequence[Slot]) -> list[str | None]:
        """Many admitted tasks' statuses in few trips. None stands for a task that is gone."""
        found: dict[bytes, str | None] = {}
        unknown = [slot for slot in slots if not slot.result]
        while unknown:
            look = producer.look_up(self.keys, [slot.id for slot in unknown[:MOST_TASKS]])
            answers = self._link.call(look, self._settings.redis_retry_s)
            for slot, answer in zip(unknown, answers, strict=False):
                if isinstance(answer, tuple):
                    slot.result = answer
                else:
                    found[slot.id] = answer
            unknown = unknown[len(answers) :]
        return [slot.result[0]["status"] if slot.result else found[slot.id] for slot in slots]

    def cancel(self, slot: Slot) -> bool:
        status = self.status(slot)
        if slot.result:
            return status == "cancelled"
        retry_s = self._settings.redis_retry_s
        ((state, still_held),) = self._link.call(producer.cancel(self.keys, [slot.id]), retry_s)
        give_up_at = time.monotonic() + _RECALL_WAIT_S
        while still_held and self._link.call(still_held, retry_s) and time.monotonic() < give_up_at:
            time.sleep(0.002)
        return state == "cancelled"

    def discard(self, ended: Sequence[bytes], unwanted: Sequence[bytes] = ()) -> None:
        """Cancel the unwanted tasks, and free their records and those of the ended ones."""
        cancels = [producer.cancel(self.keys, page) for page in pages(unwanted, len)]
        forgets = [producer.forget(self.keys, page) for page in pages([*ended, *unwanted], len)]
        # Two trips, since a record must not go unless its task has ended. If Redis is away, only
        # a saving is lost: records expire by themselves.
        with suppress(BrokerUnavailable):
            for calls in filter(None, (cancels, forgets)):
                self._link.trip(calls)

    def _look_up(self, slot: Slot, reply: str, patience_s: float = 0) -> str:
        retry_s = patience_s or self._settings.redis_retry_s
        look = producer.look_up(self.keys, [slot.id], reply)
        (answer,) = self._link.call(look, retry_s)
        # A task sent with a plain XADD has no record until it is admitted, so do that now.
        # The bound keeps a steady flow into the inbox from holding us here.
        rounds = None
        while answer is None and rounds != 0:
            left, (answer,) = self._link.trip([producer.admit_inbox(self.keys), look], retry_s)
            rounds = left if rounds is None else min(left, rounds - 1)
        if answer is None:
            raise not_found(self.keys.queue, slot.id)
        if isinstance(answer, str):
            return answer
        slot.result = answer
        return slot.result[0]["status"]


class InvalidName(TaskRejected, ValueError):
    """No task can be sent to a queue of this name."""


def _end_threads(replies: Replies, sender: Sender) -> None:
    replies.close()
    sender.close()


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _reconnect_all() -> None:
    for session in list(_SESSIONS):
        session._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reconnect_all)
