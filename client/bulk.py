"""Sending many inputs at once, in few trips."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..base.errors import BrokerUnavailable, QueueFull, TaskRejected
from ..broker import producer
from ..broker.keys import Keys
from ..broker.redis.calls import MAX_BYTES, Call, pages
from ..broker.wire import row_ids
from .encoding import encode_inputs
from .results import ResultReader
from .submitter import Submitter
from .tracked import TrackedTask

_MAX_CALLS = 16
_UNSENT = "Redis failed before it was sent"


class Bulk(NamedTuple):
    """How the inputs of one bulk submit are sent."""

    options: producer.WireOptions
    ids: Iterator[bytes]
    """They have never been used."""
    as_rows: bool
    """No caller will see the ids, so Redis may pack the inputs."""
    keep_part: bool
    """An outage after the first trip only refuses the inputs that were not sent."""


def send_all(
    keys: Keys, submitter: Submitter, reader: ResultReader, values: Sequence[object], bulk: Bulk
) -> list[TrackedTask | TaskRejected]:
    """One task or refusal for each value."""
    encoded = encode_inputs(values)
    payloads = [payload for payload in encoded if isinstance(payload, bytes)]
    outcomes: list[TrackedTask | TaskRejected] = []
    for trip in _trips(payloads, _MAX_CALLS if bulk.as_rows else 1):
        tasks, calls = zip(*(_admission(keys, reader, page, bulk) for page in trip), strict=True)
        try:
            answers = submitter.admit(calls, sum(map(len, trip)))
        except BrokerUnavailable:
            if not (outcomes and bulk.keep_part):
                raise
            outcomes += (task for page in tasks for task in page)
            outcomes += (QueueFull(_UNSENT, "redis_unavailable") for _ in payloads[len(outcomes) :])
            break
        for page, (refused, packs) in zip(tasks, answers, strict=True):
            for first, count in packs:
                page[first + count - 1].last_of = page[first].id
            outcomes += [refused.get(at, task) for at, task in enumerate(page)] if refused else page
    if len(payloads) == len(encoded):
        return outcomes
    sent = iter(outcomes)
    return [next(sent) if isinstance(payload, bytes) else payload for payload in encoded]


def _trips(payloads: Sequence[bytes], most_calls: int) -> Iterator[list[Sequence[bytes]]]:
    """Pages share a trip, up to the bytes of one, so that distance does not limit small inputs."""
    trip: list[Sequence[bytes]] = []
    size = 0
    for page in pages(payloads, len):
        trip.append(page)
        size += sum(map(len, page))
        if size >= MAX_BYTES or len(trip) == most_calls:
            yield trip
            trip, size = [], 0
    if trip:
        yield trip


def _admission(
    keys: Keys, reader: ResultReader, page: Sequence[bytes], bulk: Bulk
) -> tuple[list[TrackedTask], Call[producer.Admitted]]:
    reply = reader.name
    if bulk.as_rows:
        stem = next(bulk.ids)
        ids = row_ids(stem, range(len(page)))
        call = producer.admit_rows(keys, reply, bulk.options, stem, page)
    else:
        ids = list(islice(bulk.ids, len(page)))
        call = producer.admit(keys, reply, bulk.options, list(zip(ids, page, strict=True)))
    tasks = [TrackedTask(task_id, reply) for task_id in ids]
    reader.expect(tasks)
    return tasks, call
