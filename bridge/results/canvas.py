"""Ends a task that is part of a chain or chord, or has links, as a Celery worker would.

Celery's own backend keeps the chords' books, so both kinds of worker can share one canvas.
"""

import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from celery import Celery, states
from celery.app.task import Context
from celery.result import denied_join_result
from kombu.utils import json

from ..messages import Request
from ..servers import OUTAGES, Expiry
from .outcomes import Outcome, failure, to_json

# Celery keeps in a global whether it is inside a worker. Outside one, it would subscribe to the
# result of every task that it sends.
_AS_A_WORKER = threading.Lock()
_MAX_UNCONCLUDED = 10_000
"""Another worker may conclude a task that this one has put off, and no word of that comes."""


class Origin(NamedTuple):
    """Where a task has run, and so how its result is stored."""

    worker: str
    queue: str
    expiry: Expiry


class Canvas:
    """Sends what follows a task, and remembers what it has sent until the task is concluded."""

    def __init__(self, app: "Celery[Any]") -> None:
        self._app = app
        self._sent: dict[str | None, list[Any]] = {}
        """What has been sent for each task that an outage keeps from being concluded."""

    def is_contested(self, request: Request) -> bool:
        """Whether a worker, maybe a dead one, has claimed to send this chord's body."""
        if not (request.chord and request.group):
            return False
        backend: Any = self._app.backend
        group = request.group.encode(errors="replace")  # `conclude` fails a task for a bad name.
        return backend.get(backend.get_key_for_group(group, ".c")) not in (None, b"done")

    def conclude(
        self, task_id: str, request: Request, outcome: Outcome, origin: Origin
    ) -> str | None:
        """Send what follows the task, and store its result. Raises any of OUTAGES.

        A signature that can never be sent fails the task; the type of its error is returned.
        """
        self._app.set_current()
        # For the failures that Celery reads of a chord's other tasks. Each thread has a backend.
        backend: Any = self._app.backend
        backend.exception_to_python = rebuild_exception
        backend.expires, backend.failure_expires, backend._chord_expires = origin.expiry
        broken = None
        where = {"hostname": origin.worker, "delivery_info": {"routing_key": origin.queue}}
        context = Context(request.for_context(), id=task_id, **where)
        with _AS_A_WORKER, denied_join_result():
            try:
                if outcome.state == states.SUCCESS:
                    self._succeed(context, json.loads(to_json(outcome.value)))
                else:
                    self._fail(context, outcome)
            except Exception as error:
                _raise_if_passing(error)
                if outcome.state == states.SUCCESS:  # A failure is stored before it sends.
                    message = f"what follows the task in its canvas cannot be sent: {error!r:.300}"
                    self._fail_regardless(context, failure("TaskFailed", message))
                broken = type(error).__name__
        self._sent.pop(request.address, None)
        return broken

    def _succeed(self, context: Any, value: Any) -> None:
        lineage = {"parent_id": context.id, "root_id": context.root_id or context.id}
        following = [(callback, lineage) for callback in context.callbacks or ()]
        if context.chain:
            *later, step = context.chain
            following.append((step, lineage | {"chain": later}))
        if context.address not in self._sent and len(self._sent) >= _MAX_UNCONCLUDED:
            del self._sent[next(iter(self._sent))]
        sent = self._sent.setdefault(context.address, [])
        for signature, options in following[len(sent) :]:
            sent.append(self._app.signature(signature).apply_async((value,), **options))
        context.children.extend(sent)
        self._app.backend.mark_as_done(context.id, value, request=context)

    def _fail(self, context: Any, outcome: Outcome) -> None:
        self._app.backend.mark_as_failure(
            context.id,
            rebuild_exception(outcome.value),
            outcome.traceback,
            request=context,
            store_result=not context.ignore_result or context.store_errors_even_if_ignored,
            call_errbacks=outcome.state == states.FAILURE,
            state=outcome.state,
        )

    def _fail_regardless(self, context: Any, broken: Outcome) -> None:
        """Tell as many of those who wait as can be told, and the task's caller in any case."""
        try:
            self._fail(context, broken)
        except Exception as error:
            _raise_if_passing(error)


def _raise_if_passing(error: Exception) -> None:
    """Trying again helps after an outage, but not if a queue's name holds something else."""
    if isinstance(error, OUTAGES) and "WRONGTYPE" not in str(error):
        raise error


def rebuild_exception(stored: Any) -> Any:
    """A stored exception as an object, with the module, name and arguments that it had.

    What is stored is only data, so a module that it names is looked up among those that are
    loaded, and is never imported. Celery's own function may set off a module's lazy imports, and
    forgets the name of a module that it cannot find.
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
