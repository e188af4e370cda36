"""Which of Celery's tasks a queue's handler stands for. It never runs another.

The setting `celery_tasks` names them, and then the queue may be shared with Celery's workers.
Without it the queue is the handler's own, and the app's routes tell whose it is. If they cannot,
the first task that the queue ever gets does, and intake.py leaves other tasks in Celery's list.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple

import structlog

from ..base.errors import StartError
from ..config import QueueSettings
from .app_profile import OWN_TASKS, AppProfile, TaskProfile

log = structlog.get_logger()

LOOPS = ("celery.map", "celery.starmap", "celery.chunks")
"""Celery's tasks that call another task's function, which they name in the keyword `task`."""


class TaskNames(NamedTuple):
    """The tasks that one queue's handler stands for."""

    patterns: tuple[str, ...] = ()
    """From `celery_tasks`. With any, other messages stay in the list for Celery's workers."""
    routed: str | None = None
    """Without those: the one task that the app routes to the queue."""

    @property
    def are_known(self) -> bool:
        """If not, they include any name but those of Celery's own tasks."""
        return bool(self.patterns or self.routed)

    def include(self, name: str) -> bool:
        if name in OWN_TASKS:
            return False
        if self.patterns:
            return any(fnmatchcase(name, pattern) for pattern in self.patterns)
        return self.routed in (None, name)

    def refusal(self, name: str) -> str:
        """Why a message of this task is not run, or nothing if it is."""
        if self.include(name):
            return ""
        if name in LOOPS:
            return (
                f"{name} calls a task's function, and jitney has a handler in its place; "
                "send group(task.s(item) for item in items), which jitney runs in batches"
            )
        if name in OWN_TASKS:
            return f"{name} is Celery's own task; route it to a queue of Celery's workers"
        return (
            f"this queue's handler stands for {self.routed or ', '.join(self.patterns)}, not for "
            f"{name!r:.100}; send that to another queue, or name both in celery_tasks"
        )


def choose_names(queue: str, settings: QueueSettings, app: AppProfile) -> TaskNames:
    """Raises StartError if the names are unclear, or one of the tasks cannot be served."""
    routed = sorted(name for name, task in app.tasks.items() if task.queue == queue)
    if settings.celery_tasks:
        if own := OWN_TASKS.intersection(settings.celery_tasks):
            raise StartError(f"celery_tasks names {min(own)}, which only a Celery worker can run")
        names = TaskNames(settings.celery_tasks)
    elif queue == app.default_queue or len(routed) > 1:
        shared = (
            "is Celery's default queue, where any task may land"
            if queue == app.default_queue
            else f"gets {len(routed)} tasks from celery_app, such as {routed[0]} and {routed[1]}"
        )
        raise StartError(
            f"the queue {queue!r} {shared}; name the tasks that its handler stands for in "
            "celery_tasks, or give them a queue of their own"
        )
    elif routed:
        names = TaskNames(routed=routed[0])
    else:
        return TaskNames()
    for name in filter(names.include, app.tasks):
        _check_task(name, app.tasks[name], queue, settings)
    return names


def _check_task(name: str, task: TaskProfile, queue: str, settings: QueueSettings) -> None:
    if task.serializer != "json":
        raise StartError(f'the task {name} has the serializer {task.serializer}; set it to "json"')
    if task.has_own_backend:
        raise StartError(f"the task {name} has a backend of its own; have it use the app's")
    if task.rate_per_s and not settings.rate_limit:
        raise StartError(
            f"the task {name} has a rate_limit of {task.rate_per_s:.3g} a second for each Celery "
            f"worker; set rate_limit for the queue {queue!r}, which holds for all workers together"
        )
    for option in task.idle_options:
        log.warning("celery_option_ignored", queue=queue, task=name, option=option)
