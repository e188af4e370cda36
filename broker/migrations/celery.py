"""Moves what the Celery bridge had under way. Its tasks take their requests with them."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import closing, suppress

from ...base.options import Options
from ..entries import MAX_ENTRY_TASKS, NewEntry, digests_of
from ..outboxes.messages import CELERY
from ..payloads import Payloads
from ..redis.calls import command
from ..redis.connection import Connection
from ..results import FINAL
from . import layout_1
from .steps import Steps

_SEEN_MS = 7 * 24 * 3600 * 1000


def remember_moving(steps: Steps, broker_url: str) -> None:
    """Keep a message that a killed worker took in, but left on the broker, from running twice.

    Layout 1 knew such a message by its task's id, and the present one knows it by its digest.
    """
    with closing(Connection(broker_url, steps.queue)) as broker:
        moving = broker.call(command("LRANGE", steps.key(b"celery:moving"), 0, -1))
    for message in [item[1:] for item in moving if _was_taken_in(steps, item[1:])]:
        seen, until = steps.key(b"celery:seen"), steps.now_ms() + _SEEN_MS
        steps.write("ZADD", seen, until, digests_of([message]))
        steps.write("PEXPIREAT", seen, until)


def move_results(steps: Steps) -> None:
    """An entry had results with equal fields: those, an empty value, and each id and output."""
    name = b"results:{celery}"
    for page in steps.stream(name):
        for stream_id, (fields, _, *flat) in page:
            if layout_1.read_fields(fields)["status"] in FINAL:
                for at in range(0, len(flat), 2 * MAX_ENTRY_TASKS):
                    some = flat[at : at + 2 * MAX_ENTRY_TASKS]
                    _add_results(steps, fields, some[::2], some[1::2])
            steps.write("XDEL", steps.key(name), stream_id)
            steps.may_commit()


def _was_taken_in(steps: Steps, message: bytes) -> bool:
    fingerprint = hashlib.sha1(message, usedforsecurity=False).hexdigest()[:20]
    if steps.read("EXISTS", steps.key(f"celery:refused:{fingerprint}".encode())):
        return True
    task_id = b""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        task_id = json.loads(message)["headers"]["id"].encode()
    encoded = steps.read("GET", steps.key(b"task:" + task_id))
    return bool(encoded) and layout_1.read_record(encoded).replies.celery


def _add_results(
    steps: Steps, encoded: bytes, ids: Sequence[bytes], outputs: Sequence[bytes]
) -> None:
    fields, present = zip(*(layout_1.present_result(encoded, one) for one in outputs), strict=True)
    requests = steps.read("HMGET", steps.key(b"celery:requests"), *ids)
    entry = NewEntry("celery", Options(), Payloads.of(present), ids=ids)
    entry.envelopes = [*map(layout_1.envelope_of, requests)]
    steps.add_message(CELERY, entry, fields[0])
