"""What each kind of message becomes in the queue that it is for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ...base.options import as_bytes
from ...base.values import codec
from ...base.versions import OWN_FIELD
from ..entries import NewEntry, Origin, Route, blobs_of
from ..keys import Keys
from ..payloads import Payloads
from ..producer import stage_name
from ..redis.calls import Call
from ..redis.scripts import script
from .messages import Message, Outbox


class NoRoom(NamedTuple):
    """Where in a page the destination has stopped taking tasks."""

    serial: int
    is_whole_queue: bool
    """If not, only their tenant has filled its share, or has used up a budget."""


def origin_of(source: str, message: Message) -> Origin:
    return message.route.origin or Origin(source, message.entry)


def advance(source: str, origin: str, handovers: Sequence[Message]) -> Call[list[Message]]:
    """Tell an origin of handovers. The answer has those parts of them whose chains go on."""

    def parse(reply: list[list[list[int]]]) -> list[Message]:
        pairs = zip(handovers, reply, strict=True)
        return [message.part(*part) for message, parts in pairs for part in parts]

    ranges = [
        _range(
            origin_of(source, one).name,
            one,
            stage=one.route.stage + 1,
            bytes=len(one.outputs.data),
            version=one.fields().get(OWN_FIELD),
        )
        for one in handovers
    ]
    return script("outbox/advance", Keys(origin), {"ranges": ranges}, parse=parse)


def next_stage(source: str, message: Message) -> NewEntry:
    origin, stage, options = origin_of(source, message), message.route.stage + 1, message.options
    own = {"then": options.then[1:], "result_ttl": options.result_ttl}  # Dead letters honour it.
    return NewEntry(
        stage_name(origin.name, stage),
        options.inherited(codec=message.fields()["codec"], **own),
        message.outputs,
        traceparents=message.traceparents,
        route=Route(origin, stage, of_job=message.route.of_job),
        first=message.first,
        total=message.total,
        more={"serial": message.serial},
    )


def _can_be_read(notice: bytes, encoding: str) -> bool:
    return codec.decode_all([notice], encoding) is not None


def notices(source: str, message: Message, max_input_bytes: int) -> NewEntry:
    """A notice that its output would make too large, or too deep, is sent without it."""
    fields, inputs = message.fields(), []
    encoding = fields.get("codec", "msgpack")
    common: dict[str, Any] = {"queue": source}
    if message.options.tenant:
        common["tenant"] = as_bytes(message.options.tenant).decode(errors="replace")
    for task_id, output in zip(message.ids, message.outputs.items(), strict=True):
        notice = common | {"id": task_id.decode(errors="replace"), "status": fields["status"]}
        if message.route.job_ended:  # The output is the job's final status.
            notice = common | codec.decode(output, "json")
        elif fields["status"] != "ok":
            notice |= {"error": fields["error"], "code": fields["code"]}
        else:
            whole = codec.encode(notice | {"output": msgspec.Raw(output)}, encoding)
            if len(whole) <= max_input_bytes and _can_be_read(whole, encoding):
                inputs.append(whole)
                continue
        inputs.append(codec.encode(notice, encoding))
    return NewEntry(
        f"notice:{source}:{message.serial}",
        message.options.inherited(codec=encoding),
        Payloads.of(inputs),
        traceparents=message.traceparents,
        first=message.first,
        total=message.total,
        more={"serial": message.serial},
    )


def admit(source: str, outbox: Outbox, entries: Sequence[NewEntry]) -> Call[NoRoom | None]:
    args = {"source": source, "entries": [entry.header() for entry in entries]}
    blobs = [source.encode() + b" " + outbox.name, *blobs_of(entries)]
    return script("outbox/admit", Keys(outbox.queue), args, blobs, _no_room)


def conclude(source: str, outbox: Outbox, results: Sequence[Message]) -> Call[None]:
    """End chains at their origin with the results of their last stages."""
    ranges = [
        _range(origin_of(source, one).name, one, status=one.fields()["status"]) for one in results
    ]
    blobs = [blob for one in results for blob in (one.encoded_fields, *one.outputs.blobs)]
    return script(
        "outbox/conclude", Keys(outbox.queue), {"source": source, "ranges": ranges}, blobs
    )


def cancel(source: str, outbox: Outbox, cancels: Sequence[Message]) -> Call[None]:
    """Cancel the later stages of chains that have ended at their origin."""
    ranges = [
        _range(stage_name(one.entry, one.route.stage), one, total=one.total) for one in cancels
    ]
    return script("outbox/cancel", Keys(outbox.queue), {"source": source, "ranges": ranges})


def _range(entry: str, message: Message, **more: object) -> dict[str, object]:
    return {"entry": entry, "first": message.first, "count": message.length, **more}


def _no_room(reply: list[int]) -> NoRoom | None:
    return NoRoom(reply[0], bool(reply[1])) if reply else None
