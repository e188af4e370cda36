"""A Celery message as a jitney task. Any bytes give an answer, and only JSON is ever decoded."""

import base64
import bz2
import hashlib
import lzma
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from json import JSONDecodeError, JSONDecoder
from typing import Any, NamedTuple

import msgspec
from kombu.utils import json
from msgspec.structs import replace

from ..base.errors import TaskRejected
from ..base.options import Options, read_options
from ..base.tracing.context import read_traceparent
from ..base.values import codec
from ..broker.celery.lists import Taken
from ..broker.celery.tasks import CeleryTask
from ..broker.entries import Times, digests_of
from .app_profile import AppProfile
from .previews import shorten
from .task_names import LOOPS, TaskNames

_OPTION = "jitney_"
MAX_ID_BYTES = 1024
_AN_ID = f"printable text of 1 to {MAX_ID_BYTES} bytes"
_CANVAS_BYTES = 16 * 2**20
"""What a body may hold besides its input."""
_SHOWN = ("task", "shadow", "argsrepr", "kwargsrepr", "root_id", "parent_id", "eta", "expires")
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "application/x-gzip": zlib.decompressobj,  # Celery's "gzip" is zlib.
    "application/x-bz2": bz2.BZ2Decompressor,
    "application/x-lzma": lzma.LZMADecompressor,
}
_DECODER = JSONDecoder(object_hook=json.object_hook)
"""It reads as kombu's `loads` does, which makes a new decoder at each call."""

Signature = dict[str, Any]
_Body = tuple[list[Any] | None, dict[str, Any] | None, dict[str, Any] | None]
_NOT_FROM_A_MESSAGE = dict.fromkeys(
    ("store_errors_even_if_ignored", "call", "address", "stamp_digests")
)


class Request(msgspec.Struct):
    """What delivering a task's result needs to know of its message, under Celery's names."""

    ignore_result: bool | None = None
    root_id: str | None = None
    parent_id: str | None = None
    group: str | None = None
    group_index: int | None = None
    callbacks: list[Signature] | None = None
    errbacks: list[Signature] | None = None
    chain: list[Signature] | None = None
    chord: Signature | None = None
    store_errors_even_if_ignored: bool | None = None
    call: dict[str, Any] | None = None
    """The task's headers and arguments, if an error callback or `result_extended` needs them."""
    address: str | None = None
    """Set for delivery. It tells the task from any other that has its id."""
    stamp_digests: list[str] | None = None
    """Last, where broker/lua/lib/celery/celery.lua looks for it."""

    def is_stored(self, succeeded: bool) -> bool:
        """Whether the task's result goes to the backend."""
        return not self.ignore_result or bool(self.store_errors_even_if_ignored and not succeeded)

    @property
    def in_canvas(self) -> bool:
        return bool(self.callbacks or self.errbacks or self.chain or self.chord)

    def for_context(self) -> dict[str, Any]:
        """What an error callback finds in its `request`, with the call if that was kept."""
        return (self.call or {}) | msgspec.structs.asdict(self)


class Message(NamedTuple):
    """A task to admit, and those of its headers that Flower shows, shortened."""

    task: CeleryTask
    shown: dict[str, str]
    name: str = ""
    """Its task's, or for a map or a starmap that of the task that it would call."""
    has_time_limit: bool = False
    is_defined: bool = False
    """Whether an app is known to define the task. A name for `send_task` may be only a label."""


class Rules(NamedTuple):
    """What reading one queue's messages depends on."""

    max_input_bytes: int
    names: TaskNames = TaskNames()
    app: AppProfile = AppProfile()
    calls_errbacks: bool = False
    """Whether there is an app to call error callbacks in."""


class _Properties(msgspec.Struct):
    """The one property of a message that matters here."""

    body_encoding: str | None = None


class _Envelope(msgspec.Struct, rename={"content_type": "content-type"}):
    """A message as kombu leaves it in a list."""

    body: str
    content_type: str
    headers: dict[str, Any] | None = None
    properties: _Properties = msgspec.field(default_factory=_Properties)


class _Headed(msgspec.Struct):
    """As much of a message as it takes to answer one whose other parts are malformed."""

    headers: dict[str, Any] | None = None


class _Refusal(Exception):
    """The message is well formed, but cannot be served."""


def read_message(taken: Taken, rules: Rules) -> Message:
    fingerprint = digests_of([taken.message])
    headers: dict[str, Any] = {}
    request, called = b"", None
    try:
        envelope = _loads(taken.message)
        headers = msgspec.convert(envelope, _Headed).headers or {}
        body = _loads(_body(msgspec.convert(envelope, _Envelope), rules.max_input_bytes))
        if isinstance(body, dict):  # Protocol 1 has everything in its body.
            headers = headers | body | {"group": body.get("group") or body.get("taskset")}
            body = [body.get("args") or [], body.get("kwargs") or {}, None]
        args, kwargs, canvas = _parts(body)
        if (name := _name(headers)) in LOOPS and isinstance(kwargs.get("task"), dict):
            called = _name(kwargs["task"])
        request = _encoded(asked := _request(headers, args, kwargs, canvas, rules))
        if not (task_id := _id(headers.get("id"))):
            raise ValueError(f"its id must be {_AN_ID}")
        if why_not := rules.names.refusal(name):
            raise _Refusal(why_not)
        times = Times(0, _milliseconds(headers, "eta"), _milliseconds(headers, "expires"))
        options = _options(headers, taken.step)
        payload, is_kept = _input(args, kwargs, options.codec), bool(asked.ignore_result)
        task = CeleryTask(fingerprint, task_id, payload, request, options, times, "", is_kept)
        # A task's own `delay` always says whether its result is ignored, and `send_task` does not.
        is_defined = headers.get("ignore_result") is not None or name in rules.app.tasks
        return Message(task, _shown(headers), name, _has_time_limit(headers), is_defined)
    except (_Refusal, TaskRejected) as refusal:
        fault = str(refusal)
        # Nobody waits for an ignored result, and the sender of a stray task may not either.
        is_kept = _is_ignored(headers, rules.app) or not rules.names.include(_name(headers))
    except Exception as error:  # Decoders raise many kinds, and no message may stop the queue.
        fault, is_kept = f"the Celery message is malformed: {error}", True
    if task_id := _id(headers.get("id")):
        task = CeleryTask(fingerprint, task_id, taken.message if is_kept else b"", request or b"{}")
    else:
        task, is_kept = (
            CeleryTask(fingerprint, f"celery-{fingerprint.hex()}", taken.message, b""),
            True,
        )
    fault = fault.encode(errors="backslashreplace").decode()[:500]
    task = task._replace(options=_options_of_refused(headers), fault=fault, is_kept=is_kept)
    return Message(task, _shown(headers), called or _name(headers))


def read_request(encoded: bytes) -> Request:
    return Request(**_DECODER.decode(encoded.decode() or "{}"))


def stamp_digests(stamps: Mapping[str, Any]) -> list[str]:
    """A digest for each header and value. As in Celery, a list stands for each of its items."""
    return [
        hashlib.sha256(json.dumps([header, value], sort_keys=True).encode()).hexdigest()[:32]
        for header, values in stamps.items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None
    ]


def _request(
    headers: dict[str, Any],
    args: list[Any],
    kwargs: dict[str, Any],
    canvas: dict[str, Any],
    rules: Rules,
) -> Request:
    request = msgspec.convert(headers | canvas | _NOT_FROM_A_MESSAGE, Request)
    if _is_ignored(headers, rules.app):
        request.ignore_result = True
        task = rules.app.task(_name(headers))
        request.store_errors_even_if_ignored = task.store_errors_even_if_ignored
    if rules.app.result_extended or (rules.calls_errbacks and request.errbacks):
        request.call = _call(headers, args, kwargs)
    stamped, stamps = headers.get("stamped_headers"), headers.get("stamps")
    if isinstance(stamped, list) and isinstance(stamps, dict):
        request.stamp_digests = stamp_digests({h: stamps[h] for h in stamps if h in stamped})
    return request


def _is_ignored(headers: dict[str, Any], app: AppProfile) -> bool:
    """A message of `send_task` leaves it to the worker's app whether its result is ignored."""
    ignored = headers.get("ignore_result")
    return app.task(_name(headers)).ignore_result if ignored is None else ignored is True


def _name(headers: dict[str, Any]) -> str:
    return name if isinstance(name := headers.get("task"), str) else ""


def _has_time_limit(headers: dict[str, Any]) -> bool:
    return isinstance(limits := headers.get("timelimit"), list) and any(limits)


def _loads(text: bytes) -> Any:
    try:
        return _DECODER.decode(text.decode())
    except (JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise
    except Exception:  # Its message would quote the value.
        raise ValueError("it has a number or a __type__ that cannot be read") from None


def _parts(body: object) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """For a part that is empty, other languages send null, or PHP's [] in place of {}."""
    if isinstance(body, list):
        body = [None if part in ([], {}) else part for part in body]
    args, kwargs, canvas = msgspec.convert(body, _Body)
    return args or [], kwargs or {}, canvas or {}


def _call(headers: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    # Protocol 1 has its canvas among these.
    others = {name: headers[name] for name in headers if name not in Request.__struct_fields__}
    return others | {"args": args, "kwargs": kwargs}


def _shown(headers: dict[str, Any]) -> dict[str, str]:
    return {name: shorten(str(headers[name])) for name in _SHOWN if headers.get(name)}


def _encoded(request: Request) -> bytes:
    links = [*(request.callbacks or ()), *(request.errbacks or ()), *(request.chain or ())]
    for link in (*links, request.chord or {}):
        options = link.get("options")
        task_id = options.get("task_id") if isinstance(options, dict) else None
        # Celery would send it, and print a traceback when it drops the result's handle.
        if task_id is not None and not _id(task_id):
            raise ValueError(f"a task_id in its canvas must be {_AN_ID}")
    given = msgspec.structs.asdict(request).items()
    return json.dumps({name: value for name, value in given if value is not None}).encode()


def _id(task_id: object) -> str:
    if isinstance(task_id, str) and task_id.isprintable():
        return task_id if len(task_id.encode()) <= MAX_ID_BYTES else ""
    return ""


def _body(envelope: _Envelope, max_input_bytes: int) -> bytes:
    if envelope.content_type != "application/json":
        pickled = envelope.content_type == "application/x-python-serialize"
        kind = "pickle" if pickled else repr(envelope.content_type[:60])
        raise _Refusal(f'jitney does not read {kind} messages; send with serializer="json"')
    body = envelope.body.encode()
    if envelope.properties.body_encoding == "base64":
        body = base64.b64decode(body)
    limit = 2 * max_input_bytes + _CANVAS_BYTES
    if compression := (envelope.headers or {}).get("compression"):
        if compression not in _DECOMPRESSORS:
            raise _Refusal(
                f"jitney does not read {compression!r:.60}; compress with gzip, bzip2 or lzma"
            )
        body = _DECOMPRESSORS[compression]().decompress(body, limit)
    if len(body) >= limit:
        raise _Refusal(
            f"the message unpacks to over {limit} bytes; max_input_bytes is {max_input_bytes}"
        )
    return body


def _input(args: list[Any], kwargs: dict[str, Any], name: str) -> bytes:
    value: object = {"args": args, "kwargs": kwargs}
    if not (args and kwargs):
        value = args[0] if len(args) == 1 else args or kwargs or None
    try:
        return codec.encode(value, "json" if name == "json" else codec.WITH_TIMES)
    except codec.CodecError as error:
        raise _Refusal(f"the input cannot be sent: {error}") from None


def _options(headers: dict[str, Any], step: int) -> Options:
    fields: dict[str, str] = {}
    for header, value in headers.items():
        if header.startswith(_OPTION) and value not in (None, ""):
            is_list = header == "jitney_then" and isinstance(value, list)
            fields[header.removeprefix(_OPTION)] = json.dumps(value) if is_list else str(value)
    if "id" in fields or "input" in fields:
        raise _Refusal("jitney_id and jitney_input are not options; pass task_id= and args=")
    # OpenTelemetry's instrumentation of Celery sends the plain header.
    contexts = fields.pop("traceparent", None), headers.get("traceparent")
    options = _read_options(step, *fields.items())
    traceparent = next(filter(None, map(read_traceparent, contexts)), None)
    return replace(options, traceparent=traceparent) if traceparent else options


@lru_cache(maxsize=256)
def _read_options(step: int, *fields: tuple[str, str]) -> Options:
    # The default is msgpack, because Celery's JSON carries bytes, and jitney's makes them text.
    options = read_options(fields, Options(priority="low" if step else "normal"))
    # Those who read a public reply stream cannot read the extension that keeps a time as it is.
    keeps_times = options.codec == "msgpack" and not options.reply_to
    return replace(options, codec=codec.WITH_TIMES) if keeps_times else options


def _options_of_refused(headers: dict[str, Any]) -> Options:
    """Those of its dead letter, whose input is the whole message."""
    with suppress(Exception):
        return _read_options(0, ("codec", "json"), ("tenant", str(headers["jitney_tenant"])))
    return Options(codec="json")


def _milliseconds(headers: dict[str, Any], name: str) -> int:
    if not headers.get(name):
        return 0
    try:
        moment = datetime.fromisoformat(headers[name])
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an ISO 8601 time, not {headers[name]!r:.60}") from None
    return max(1, round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
