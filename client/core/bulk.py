"""Sending many inputs at once, in few round trips."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...base.errors import BrokerUnavailable, QueueFull, TaskRejected
from ...base.options import Options
from ...broker import entries
from ...broker.entries import NewEntry
from ...broker.payloads import Payloads
from ...broker.redis.calls import MAX_BYTES
from .encoding import encode_inputs
from .results import ResultReader
from .submitter import Submitter
from .tracked import TrackedTask

_MAX_TASKS_PER_ROUND_TRIP = 2048
_UNSENT = "Redis failed before it was sent"


class Bulk(NamedTuple):
    """How the inputs of one bulk submit are sent."""

    options: Options
    names: Iterator[str]
    """For its entries. They have never been used."""
    shows_ids: bool
    """A caller will see the ids, and may send a task again under its id."""
    keep_part: bool
    """An outage after the first round trip only refuses the inputs that were not sent."""


async def send_all(
    submitter: Submitter, reader: ResultReader, values: Sequence[object], bulk: Bulk
) -> list[TrackedTask | TaskRejected]:
    """One task or refusal for each value."""
    encoded = encode_inputs(values)
    payloads = [payload for payload in encoded if isinstance(payload, bytes)]
    outcomes: list[TrackedTask | TaskRejected] = []
    for sent in _round_trips(payloads, entries.reply_names(reader.name, bulk.options), bulk):
        tasks = [TrackedTask(one, reader.name) for entry in sent for one in entry.task_ids()]
        reader.expect(tasks)
        try:
            refused = await submitter.admit_entries(sent, reader.name)
        except BrokerUnavailable:
            if not (outcomes and bulk.keep_part):
                raise
            outcomes += tasks
            outcomes += (QueueFull(_UNSENT, "redis_unavailable") for _ in payloads[len(outcomes) :])
            break
        outcomes += [refused.get(at, task) for at, task in enumerate(tasks)] if refused else tasks
    if len(payloads) == len(encoded):
        return outcomes
    answers = iter(outcomes)
    return [next(answers) if isinstance(payload, bytes) else payload for payload in encoded]


def _round_trips(payloads: Sequence[bytes], replies: bytes, bulk: Bulk) -> Iterator[list[NewEntry]]:
    """Entries share a round trip, up to one call's bytes, so that distance does not limit them."""
    sent: list[NewEntry] = []
    tasks = weight = 0
    for inputs in entries.split(payloads):
        digests = entries.digests_of(inputs) if bulk.shows_ids else b""
        sent.append(NewEntry(next(bulk.names), bulk.options, Payloads.of(inputs), replies, digests))
        tasks, weight = tasks + len(inputs), weight + sent[-1].weight
        if weight >= MAX_BYTES or tasks >= _MAX_TASKS_PER_ROUND_TRIP:
            yield sent
            sent, tasks, weight = [], 0, 0
    if sent:
        yield sent
