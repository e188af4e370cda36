"""What a Celery app decides about its messages and results, as plain data for the worker.

A worker with no `celery_app` reads a blank app, and so has Celery's defaults and its variables.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
from celery import Celery
from celery.app.routes import MapRoute
from celery.utils.time import rate

from ..base.errors import StartError
from ..broker.celery.lists import DEFAULT_NAMING, ListNaming
from ..config import Settings
from .app_urls import backend_of, broker_of

DAY_S = 24 * 3600
OWN_TASKS = frozenset(
    f"celery.{name}"
    for name in (
        *("accumulate", "backend_cleanup", "chain", "chord", "chord_unlock"),
        *("chunks", "group", "map", "ping", "starmap"),
    )
)
"""The tasks that Celery itself defines. An app's own may begin with `celery.` too."""

_BROKER_OPTIONS = ("fanout_prefix", "fanout_patterns")
_BACKEND_OPTIONS = ("global_keyprefix", "result_chord_ordered")
_SETTINGS = ("control_exchange", "event_exchange", "result_chord_join_timeout")
_IDLE_OPTIONS = ("time_limit", "soft_time_limit", "track_started", "autoretry_for")


class TaskProfile(msgspec.Struct, frozen=True):
    """One of the app's tasks."""

    queue: str | None = None
    """Where it goes if the call names no queue. None if a router needs the call to tell."""
    ignore_result: bool = False
    store_errors_even_if_ignored: bool = False
    serializer: str = "json"
    rate_per_s: float = 0
    has_own_backend: bool = False
    idle_options: tuple[str, ...] = ()
    """The options that it sets, and that mean something only to a Celery worker."""


class AppProfile(msgspec.Struct, frozen=True):
    """The app as a whole."""

    broker_url: str | None = None
    backend_url: str | None = None
    naming: ListNaming = DEFAULT_NAMING
    broker_options: dict[str, Any] = {}
    backend_options: dict[str, Any] = {}
    conf: dict[str, Any] = {}
    """These three hold, under Celery's names, what all who share the servers must agree on."""
    result_expires_s: float = DAY_S
    failure_expires_s: float = DAY_S
    chord_expires_s: float = DAY_S
    """For all three, 0 is never."""
    result_extended: bool = False
    default_queue: str = "celery"
    tasks: dict[str, TaskProfile] = {}
    other_tasks: TaskProfile = TaskProfile()
    """What holds for a name that the app does not know."""

    def task(self, name: str) -> TaskProfile:
        return self.tasks.get(name, self.other_tasks)


def read_profile(app: "Celery[Any]", settings: Settings) -> AppProfile:
    """Raises StartError, with the name of Celery's setting, for what a worker cannot follow."""
    conf: Any = app.conf
    for setting, lost in (
        ("task_serializer", "its messages or its commands, such as revoke"),
        ("result_serializer", "the results of a chord's other tasks, nor the app read jitney's"),
    ):
        if conf[setting] != "json":
            raise StartError(
                f"Celery's {setting} is {conf[setting]!r:.60}, so a worker could not read {lost}; "
                'set it to "json"'
            )
    expires_s = _seconds(conf.result_expires or 0, 0)
    other_tasks = TaskProfile(
        ignore_result=bool(conf.task_ignore_result),
        store_errors_even_if_ignored=bool(conf.task_store_errors_even_if_ignored),
    )
    return AppProfile(
        broker_url=None if settings.celery_broker_url else broker_of(app),
        backend_url=None if settings.celery_result_backend else backend_of(app),
        naming=_naming(conf.broker_transport_options),
        broker_options=_chosen(conf.broker_transport_options, _BROKER_OPTIONS),
        backend_options=_chosen(conf.result_backend_transport_options, _BACKEND_OPTIONS),
        conf={name: conf[name] for name in _SETTINGS},
        result_expires_s=expires_s,
        failure_expires_s=_seconds(conf.result_failure_expires, expires_s),
        chord_expires_s=_seconds(conf.result_chord_expires, expires_s and max(expires_s, DAY_S)),
        result_extended=bool(conf.result_extended),
        default_queue=conf.task_default_queue,
        tasks=_tasks(app, other_tasks),
        other_tasks=other_tasks,
    )


def _tasks(app: Any, other_tasks: TaskProfile) -> dict[str, TaskProfile]:
    """A task whose body has become a handler may be left only as a name in the routes."""
    tables: list[Any] = [route for route in app.amqp.routes if isinstance(route, MapRoute)]
    tasks = {
        name: msgspec.structs.replace(other_tasks, queue=_queue_of(app, name))
        for table in tables
        for name in table.map
    }
    tasks |= {name: _task(app, task) for name, task in app.tasks.items()}
    return {name: task for name, task in tasks.items() if name not in OWN_TASKS}


def _queue_of(app: Any, name: str, task: Any = None) -> str | None:
    with suppress(Exception):  # A router of the app's may fail on a call with no arguments.
        route = app.amqp.router.route({"queue": getattr(task, "queue", None)}, name, (), {}, task)
        return str(route["queue"].name)
    return None


def _task(app: Any, task: Any) -> TaskProfile:
    return TaskProfile(
        queue=_queue_of(app, task.name, task),
        ignore_result=bool(task.ignore_result),
        store_errors_even_if_ignored=bool(task.store_errors_even_if_ignored),
        serializer=str(task.serializer),
        rate_per_s=0 if app.conf.worker_disable_rate_limits else rate(task.rate_limit),
        has_own_backend=bool(vars(type(task)).get("backend") or task._backend),
        idle_options=tuple(name for name in _IDLE_OPTIONS if getattr(task, name, None)),
    )


def _naming(options: dict[str, Any]) -> ListNaming:
    # A producer caps a priority at 9, so no message reaches a higher step.
    steps = options.get("priority_steps") or DEFAULT_NAMING.priority_steps
    given = _chosen(options, ("global_keyprefix", "sep"))
    return ListNaming(**given, priority_steps=tuple(dict.fromkeys(s for s in steps if s <= 9)))


def _chosen(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if options.get(name) is not None}


def _seconds(expires: timedelta | float | str | None, if_unset: float) -> float:
    if isinstance(expires, timedelta):
        return expires.total_seconds()
    return if_unset if expires is None else float(expires)
