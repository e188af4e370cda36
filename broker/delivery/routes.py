"""The calls that take a result along its route. See lua/lib/routes.lua."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import msgspec

from ...base import codec
from ..keys import Keys, queue_named
from ..redis.calls import Argument, Call, command, uncopied
from ..redis.scripts import script
from .collector import Reply


class Destination(NamedTuple):
    """What the name of a stream for another queue says of all its results."""

    stream: bytes
    kind: str
    """stage, result, notice or cancel: the script that receives them."""
    queue: str
    home: str
    """The queue that their tasks were submitted to."""
    tenant: str

    @classmethod
    def of(cls, stream: bytes) -> Self:
        kind, queue, home, _, tenant = stream.removeprefix(b"{to}").split(b" ", 4)
        names = queue_named(queue), queue_named(home), tenant.decode(errors="replace")
        return cls(stream, kind.decode(), *names)


class Location(NamedTuple):
    """Where a task with a route is: under an id in a later stage's queue, or else still at home."""

    queue: str = ""
    id: bytes = b""


def receive(source: str, destination: Destination, replies: Sequence[Reply]) -> Call[int]:
    """The answer is how many, from the first on, the destination has taken."""
    args: list[Argument] = [source, destination.stream]
    for reply in replies:
        is_notice = destination.kind == "notice"
        payload, shorter = _notices(destination, reply) if is_notice else (reply.output, b"")
        fields = msgspec.json.encode([*chain.from_iterable(reply.fields.items())])
        args += reply.entry_id.removesuffix(b"-0"), reply.id, fields, uncopied(payload), shorter
    return script(f"delivery/{destination.kind}", Keys(destination.queue), args, int)


def advance(home: Keys, replies: Sequence[Reply]) -> Call[list[int]]:
    """For each handover, 1 if its chain goes on."""
    args = ((one.id, one.fields["serial"], one.fields["stage"]) for one in replies)
    return script("delivery/advance", home, chain.from_iterable(args))


def locate(keys: Keys, task_id: bytes) -> Call[Location | None]:
    """None if the task has ended, or has neither `then` nor `notify`."""

    def parse(reply: list[bytes] | None) -> Location | None:
        if reply:
            return Location(queue_named(reply[0]), reply[1])
        return None if reply is None else Location()

    return script("delivery/locate", keys, (task_id,), parse)


def any_routing(keys: Keys) -> Call[int]:
    return command("EXISTS", *keys.routing)


def survey(keys: Keys) -> Call[list[str]]:
    """The answer is the queue's neighbours."""
    return script("delivery/survey", keys, (), lambda names: [*map(queue_named, names)])


def _notices(destination: Destination, reply: Reply) -> tuple[bytes, bytes]:
    """A notice, and the same without its output. That is put in as it is, and never decoded."""
    fields = reply.fields
    notice: dict[str, Any] = {"queue": destination.home}
    if destination.tenant:
        notice["tenant"] = destination.tenant
    if "job" in fields:  # The output is the job's final status.
        return codec.encode(notice | codec.decode(reply.output, "json"), "json"), b""
    notice |= {"id": reply.id.decode(errors="replace"), "status": fields["status"]}
    if fields["status"] != "ok":
        return codec.encode(notice | {"error": fields["error"], "code": fields["code"]}), b""
    whole = notice | {"output": msgspec.Raw(reply.output)}
    return codec.encode(whole, fields["codec"]), codec.encode(notice, fields["codec"])
