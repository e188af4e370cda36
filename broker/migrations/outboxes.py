"""Moves what was on its way to another queue, and the chains at later stages."""

from msgspec.structs import replace

from ...base.options import PRIORITIES, Options, as_text
from ..entries import NewEntry, Origin, Route
from ..payloads import Payloads
from ..redis.calls import command
from . import layout_1
from .layout_1 import Chain, Record, Task, Terms, chain_name, encode_fields
from .results import move_chunks, read_logs, streaming
from .steps import Steps
from .tasks import entry_for

_LOST = encode_fields({"status": "error", "code": "crashed", "error": "Redis has lost the task"})
_BYTES_AT_A_STAGE = 256
"""What a forwarded task counts as until its next handover, since its size was not stored."""


def _destination_of(stream: bytes) -> str:
    """A stream was named "{to}KIND QUEUE ORIGIN PRIORITY TENANT"."""
    return layout_1.queue_named(as_text(stream.split(b" ")[1]))


def move_deliveries(steps: Steps) -> None:
    """What its destination has admitted already is left out, though it was not acknowledged."""
    for streams in steps.fields("ZSCAN", b"deliveries"):
        for stream in streams:
            name, queue = b"results:" + stream, _destination_of(stream)
            # This is read before the stream. See `forget_received`.
            key = steps.key(b"received:%s %s" % (steps.queue.encode(), stream), queue)
            received = int(steps.call(command("GET", key), queue) or 0)
            for page in steps.stream(name):
                for stream_id, (fields, _, task_id, output) in page:
                    if int(stream_id.removesuffix(b"-0")) > received:
                        _move_delivery(steps, stream, task_id, fields, output)
                    steps.write("XDEL", steps.key(name), stream_id)
                    steps.may_commit()
            steps.write("ZREM", steps.key(b"deliveries"), stream)


def forget_received(steps: Steps, name: bytes) -> None:
    """Delete the last serial that was admitted from another queue's stream.

    That queue may have yet to be migrated, so its stream first loses all that was admitted.
    """
    source, stream = name.removeprefix(b"received:").split(b" ", 1)
    if serial := steps.read("GET", steps.key(name)):
        key = steps.key(b"results:" + stream, source.decode())
        steps.call(command("XTRIM", key, "MINID", int(serial) + 1), source.decode())
    steps.write("DEL", steps.key(name))


def move_chains(steps: Steps) -> None:
    """Move the routes that are left once the tasks of this queue have taken theirs."""
    for page in steps.fields("HSCAN", b"routes"):
        ids = [*page]
        records = steps.read_each("GET", [steps.key(b"task:" + task_id) for task_id in ids])
        requests = steps.read("HMGET", steps.key(b"celery:requests"), *ids)
        found = zip(ids, records, requests, read_logs(steps, ids), strict=True)
        for task_id, encoded, request, log in found:
            chain = layout_1.read_chain(page[task_id])
            record = layout_1.read_record(encoded) if encoded else Record()
            if record.ticket and chain.stage and not chain.origin:
                _move_forwarded(steps, task_id, chain, record, request, log)
            else:
                _conclude(steps, task_id, chain, record)
            steps.write("HDEL", steps.key(b"routes"), task_id)
            steps.may_commit()


def _move_delivery(
    steps: Steps, stream: bytes, task_id: bytes, encoded: bytes, output: bytes
) -> None:
    kind, _, origin, priority, tenant = as_text(stream).removeprefix("{to}").split(" ", 4)
    encoded, output = layout_1.present_result(encoded, output)
    fields, queue = layout_1.read_fields(encoded), _destination_of(stream)
    traceparent = fields.pop("traceparent", "")
    options = Options(priority=PRIORITIES[int(priority)], tenant=tenant, traceparent=traceparent)
    entry = NewEntry("notice", options, Payloads.of([output]))
    if kind == "notice":
        entry.ids, entry.route = [task_id], Route(job_ended=fields.pop("job", None) is not None)
    elif kind == "cancel":  # The id of a stage ended in its chain's serial and its own number.
        _, serial, number = task_id.rsplit(b":", 2)
        entry.name, entry.route = chain_name(origin, int(serial)), Route(stage=int(number))
    else:
        entry.name = chain_name(origin, fields.pop("serial"))
        entry.route = Route(Origin(origin, entry.name))
    if kind == "stage":  # It had the number of the stage that it was for.
        entry.options = replace(options, then=(queue, *layout_1.queues_named(fields.pop("then"))))
        stage = int(fields.pop("stage")) - 1
        entry.route = replace(entry.route, stage=stage) if stage else Route()
    steps.add_message(f"{kind} {queue}", entry, encode_fields(fields))


def _move_forwarded(
    steps: Steps,
    task_id: bytes,
    chain: Chain,
    record: Record,
    request: bytes | None,
    log: bytes | None,
) -> None:
    options = streaming(replace(chain.options, result_ttl=record.result_ttl), log)
    task = Task(Terms(options, record.ticket // 1000, 0, 0, 0), task_id, b"")
    entry = entry_for(chain_name(steps.queue, chain.serial), task, record, request)
    only = {"first": 0, "count": 1, "state": "forwarded", "stage": chain.stage}
    only |= {"bytes": _BYTES_AT_A_STAGE, "since": task.terms.since, "ticket": record.ticket}
    steps.add_entry(entry, [only | move_chunks(steps, task_id, f"{entry.name}.0", log)])
    steps.write("DEL", steps.key(b"task:" + task_id))


def _conclude(steps: Steps, task_id: bytes, chain: Chain, record: Record) -> None:
    """Send on the result of a task that version 0.1.0, which knew no routes, has ended."""
    options, fields = chain.options, record.fields or _LOST
    name = chain_name(chain.origin or steps.queue, chain.serial)
    entry = NewEntry(name, options, Payloads.of([record.output]), ids=[task_id])
    if chain.origin:
        entry.route = Route(Origin(chain.origin, name))
        fields = encode_fields(layout_1.read_fields(fields) | {"queue": steps.queue})
        steps.add_message(f"result {chain.origin}", entry, fields)
    elif chain.stage:
        entry.route = Route(stage=chain.stage)
        steps.add_message(f"cancel {options.then[chain.stage - 1]}", entry, fields)
    if options.notify:
        steps.add_message(f"notice {options.notify}", entry, fields)
