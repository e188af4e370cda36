"""A jitney result as Celery stores it, and as its caller raises it."""

import builtins
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from celery import states
from kombu.utils import json

from ...base.values import codec
from ..messages import Request

_REVOKED = {"cancelled": "revoked", "expired": "expired"}


class Outcome(NamedTuple):
    """How a task ended, in Celery's terms."""

    state: str
    value: Any
    """The output, or the exception as a backend stores it: a module, a class and arguments."""
    traceback: str | None = None


class _Encoder(json.JSONEncoder):
    """Celery's JSON encoder, which here also writes arrays."""

    def default(self, o: Any) -> Any:
        array = codec.as_array(o)
        return super().default(o) if array is None else array.tolist()


def outcome_of(fields: Mapping[str, str], output: bytes) -> Outcome:
    status = fields["status"]
    if status in _REVOKED:
        revoked = _stored("celery.exceptions", "TaskRevokedError", _REVOKED[status])
        return Outcome(states.REVOKED, revoked)
    if "exception" in fields:
        with suppress(Exception):  # An argument may look like one of kombu's typed values.
            return Outcome(states.FAILURE, json.loads(fields["exception"]), fields["traceback"])
    if status != "ok":
        name = fields.get("error_type") or ("TaskFailed" if status == "error" else "TaskRejected")
        return failure(name, fields["error"], fields.get("traceback"))
    try:
        return Outcome(states.SUCCESS, codec.decode(output, fields["codec"]))
    except codec.CodecError as error:
        return unsendable(error)


def failure(name: str, message: str, traceback: str | None = None) -> Outcome:
    return Outcome(states.FAILURE, _stored(_module_of(name), name, message), traceback)


def unsendable(error: Exception) -> Outcome:
    return failure("TaskFailed", f"the output cannot be sent as Celery's JSON: {error!s:.300}")


def to_json(value: object) -> str:
    """Celery's JSON, with arrays as lists. Raises TypeError, ValueError or RecursionError."""
    return json.dumps(value, cls=_Encoder)


def stored_form(task_id: str, outcome: Outcome, request: Request, extra: dict[str, Any]) -> bytes:
    """Raises TypeError, ValueError or RecursionError if a caller could not read it."""
    meta = {
        "status": outcome.state,  # First, where celery/store.lua looks for it.
        "result": outcome.value,
        "traceback": outcome.traceback,
        "children": [],
        "date_done": datetime.now(UTC).isoformat(),
        "task_id": task_id,
    }
    meta |= {"group_id": request.group} if request.group else {}
    meta |= {"parent_id": request.parent_id} if request.parent_id else {}
    meta |= {name: value for name, value in extra.items() if name not in meta}
    if '"__type__"' in (stored := to_json(meta)):
        try:
            json.loads(stored)
        except Exception:  # Each of kombu's decoders has its own kinds, which quote the value.
            raise ValueError(
                "it has an object with just the keys __type__ and __value__, "
                "which Celery keeps for its own types"
            ) from None
    return stored.encode()


def extended(request: Request, worker: str, queue: str) -> dict[str, Any]:
    """What `result_extended` adds to a stored result."""
    call = request.call or {}
    fields = {name: call.get(name) for name in ("args", "kwargs", "retries")}
    fields |= {"name": call.get("task"), "worker": worker, "queue": queue}
    if isinstance(stamps := call.get("stamps"), dict) and stamps:
        return stamps | fields | {"stamped_headers": call.get("stamped_headers")}
    return fields


def _module_of(name: str) -> str:
    """Where the caller finds the built-in or jitney's own class. Any other it makes up."""
    builtin = getattr(builtins, name, None)
    if name in ("TaskFailed", "TaskRejected"):
        return "jitney"
    is_builtin = isinstance(builtin, type) and issubclass(builtin, Exception)
    return "builtins" if is_builtin else "jitney.handler"


def _stored(module: str, name: str, message: str) -> dict[str, Any]:
    return {"exc_type": name, "exc_message": [message], "exc_module": module}
