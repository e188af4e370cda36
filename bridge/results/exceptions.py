"""A stored exception as an object, for Celery's own code and for error callbacks.

What is stored is data: a module that it names is looked up among those that are loaded, and is
never imported.
"""

import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any


def rebuild(stored: Any) -> Any:
    """The exception, with the module, name and arguments that it was stored with.

    Celery's own version may set off a module's lazy imports, and forgets a module that it lacks.
    """
    if not stored or isinstance(stored, BaseException):
        return stored or None
    module, name = stored.get("exc_module") or "celery.exceptions", stored["exc_type"]
    message = stored.get("exc_message", "")
    args = tuple(message) if isinstance(message, list | tuple) else (message,)
    error: Exception = _stand_in(module, name)()
    if kind := _loaded_class(module, name):
        with suppress(Exception):
            error = kind(*args)
    error.args = args  # A constructor may have changed them, and the caller's will again.
    return error


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


@lru_cache(maxsize=256)
def _stand_in(module: str, name: str) -> type[Exception]:
    return type(name.rpartition(".")[2], (Exception,), {"__module__": module, "__qualname__": name})
