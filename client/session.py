"""All that a client does, as blocking calls. Only waiting differs between its two faces.

After a fork, the child drops the parent's connections and reply stream and makes its own.
"""

import itertools
import os
import secrets
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypedDict

from ..base import codec
from ..base.errors import BrokerUnavailable, QueueFull, TaskRejected
from ..broker import producer
from ..broker.keys import Keys
from ..broker.link import Link
from ..broker.scripts import MOST_TASKS, pages
from ..config import ClientSettings, load_client
from .replies import Replies, not_found
from .slot import Slot

_MOST_ID_BYTES = 1024
_RECALL_WAIT_S = 1.0
_ADMIT_PAGE = 128
"""Few enough that a worker's pull is not kept waiting behind them."""


class BulkOptions(TypedDict, total=False):
    """Task options that many tasks may share. docs/client.md explains each."""

    reply_to: str | None
    priority: str | None
    tenant: str | None
    size: int | None
    batch_key: str | None
    instance: str | None
    ttl: float | None
    delay: float | None
    stream: bool | None
    streaming: bool | None


class Options(BulkOptions, total=False):
    id: str | None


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
        self._id_prefix = secrets.token_hex(10).encode()
        self._id_numbers = itertools.count()
        # The reader's thread must not keep a forgotten client alive, nor outlive it.
        self._close_replies = weakref.finalize(self, self.replies.close)

    def _after_fork(self) -> None:
        if self._close_replies.detach():
            self._connect()

    def close(self) -> None:
        self._close_replies()
        self._link.close()

    def submit(self, value: object, options: Mapping[str, object]) -> Slot:
        options = dict(options)
        task_id = options.pop("id", None)
        if task_id is None or task_id == "":
            (outcome,) = self.submit_all([value], wire_options(options))
        else:
            # A chosen id may name a task that has ended, so its result is looked up when wanted.
            slot = Slot(encode_id(task_id))
            task = slot.id, encode_input(value)
            outcome = self._admit("", wire_options(options), [task]).get(0, slot)
        if isinstance(outcome, TaskRejected):
            raise outcome
        return outcome

    def submit_all(
        self,
        values: Sequence[object],
        options: Mapping[str, str],
        ids: Iterator[bytes] | None = None,
        keep_part: bool = False,
    ) -> list[Slot | TaskRejected]:
        """One slot or refusal for each value. Any `ids` must never have been used.

        With `keep_part`, an outage after the first trip only refuses the unsent values.
        """
        outcomes: list[Slot | TaskRejected] = []
        tasks: list[tuple[int, Slot, bytes]] = []
        reply = self.replies.name
        for index, value in enumerate(values):
            try:
                payload = encode_input(value)
            except TaskRejected as error:
                outcomes.append(error)
                continue
            task_id = next(ids) if ids else b"%s%x" % (self._id_prefix, next(self._id_numbers))
            slot = Slot(task_id, reply)
            outcomes.append(slot)
            tasks.append((index, slot, payload))
        self.replies.expect(slot for _, slot, _ in tasks)
        unsent = len(tasks)
        for page in pages(tasks, lambda task: len(task[2]), _ADMIT_PAGE):
            first, unsent = unsent == len(tasks), unsent - len(page)
            try:
                refused = self._admit(reply, options, [(slot.id, data) for _, slot, data in page])
            except BrokerUnavailable:
                if first or not keep_part:
                    raise
                for index, _, _ in tasks[len(tasks) - unsent :]:
                    outcomes[index] = QueueFull(
                        "Redis failed before it was sent", "redis_unavailable"
                    )
                break
            for position, refusal in refused.items():
                outcomes[page[position][0]] = refusal
        return outcomes

    def _admit(
        self, reply: str, options: Mapping[str, str], tasks: list[tuple[bytes, bytes]]
    ) -> dict[int, TaskRejected]:
        calls = [producer.admit(self.keys, reply, options, tasks)]
        wanted, retry_s = self._settings.min_replicas, self._settings.redis_retry_s
        if wanted:
            calls += producer.wait_for_replicas(self.keys, wanted)
        give_up_at = time.monotonic() + retry_s
        while True:
            try:
                answers = self._link.trip(calls, retry_s)
            except QueueFull as error:
                return dict.fromkeys(range(len(tasks)), error)
            refused: dict[int, TaskRejected] = answers[0]
            if not wanted or answers[-1] >= wanted or len(refused) == len(tasks):
                return refused
            if time.monotonic() > give_up_at:
                raise BrokerUnavailable(
                    f"only {answers[-1]} of min_replicas = {wanted} replicas confirmed the task; "
                    "the primary has it, and it may run"
                )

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


def encode_id(task_id: object) -> bytes:
    encoded = _text("id", task_id).encode()
    if len(encoded) > _MOST_ID_BYTES:
        raise TaskRejected(f"id is {len(encoded)} bytes long; the limit is {_MOST_ID_BYTES}")
    return encoded


def encode_input(value: object) -> bytes:
    try:
        payload = codec.encode(value)
        codec.check_depth(value, payload)
    except codec.CodecError as error:
        raise TaskRejected(f"the input cannot be sent: {error}") from None
    return payload


def wire_options(options: Mapping[str, object]) -> dict[str, str]:
    """Options as the wire spells them. Redis checks them, as it does for every other door."""
    if options.get("id") is not None:
        raise TaskRejected("id names one task; to choose ids, call submit for each")
    for name in ("input", "codec"):
        if name in options:
            raise TaskRejected(f"{name} is not an option: the client sets it")
    return {name: "" if value is None else _text(name, value) for name, value in options.items()}


def _text(name: str, value: object) -> str:
    try:
        return (value if isinstance(value, bytes) else str(value).encode()).decode()
    except UnicodeError:
        raise TaskRejected(f"{name} must be valid Unicode text, not {value!r}") from None


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _reconnect_all() -> None:
    for session in list(_SESSIONS):
        session._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reconnect_all)
