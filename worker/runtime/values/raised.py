"""A handler's exception as data, in the JSON that Celery's result backend stores.

An instance writes it without Celery, which need not be installed there.
"""

import base64
import json
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from msgspec.structs import replace

from ....base.records import Failure

_MAX_ARGUMENTS, _MAX_CHARACTERS = 32, 16_000


def with_exception(failure: Failure, error: BaseException) -> Failure:
    """The failure, with the module, name and arguments from which a caller can raise it again.

    If its class does not take its own arguments, the nearest base that does stands in for it.
    Nothing is added if that would be Exception itself, nor for SystemExit and its like.
    """
    if len(error.args) > _MAX_ARGUMENTS:
        return failure
    for kind in type(error).__mro__:
        if not issubclass(kind, Exception) or (kind is Exception and kind is not type(error)):
            continue
        args = error.args if error.args or kind is type(error) else (failure.error,)
        with suppress(Exception):
            kind(*args)
            stored = {
                "exc_type": kind.__qualname__,
                "exc_message": list(map(_sendable, args)),
                "exc_module": kind.__module__,
            }
            return replace(failure, exception=json.dumps(stored, default=_typed))
    return failure


def _sendable(arg: object) -> object:
    """The argument, or a text in its place if it is too long or JSON cannot hold it."""
    if isinstance(arg, str | bytes):
        return arg[:_MAX_CHARACTERS]
    with suppress(TypeError, ValueError, RecursionError):
        if len(json.dumps(arg, default=_typed)) <= _MAX_CHARACTERS:
            return arg
    return repr(arg)[:_MAX_CHARACTERS]


def _typed(value: object) -> dict[str, Any]:
    """The values that Celery's JSON has beyond the standard ones."""
    stored: tuple[str, object]
    match value:
        case datetime():
            stored = "datetime", value.isoformat()
        case date():
            stored = "date", value.isoformat()
        case time():
            stored = "time", value.isoformat()
        case Decimal():
            stored = "decimal", str(value)
        case UUID():
            stored = "uuid", {"hex": value.hex}
        case bytes():
            stored = "base64", base64.b64encode(value).decode()
        case _:
            raise TypeError(type(value).__name__)
    return {"__type__": stored[0], "__value__": stored[1]}
