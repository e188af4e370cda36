"""The messages that still lie in Celery's lists, for an operator who lists or cancels tasks."""

import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial

from ...broker.celery import tasks as celery_tasks
from ...broker.celery.backlog import Backlog
from ...broker.celery.lists import Lists, Taken
from ...broker.celery.tasks import CeleryTask
from ...broker.keys import Keys
from ...broker.redis.calls import MAX_BYTES, MAX_TASKS, Call, T
from ...broker.redis.connection import Connection
from ...config import ClientSettings
from ..messages import Rules, read_message
from ..task_names import TaskNames

_LEASE_S, _BUSY_S = 2.0, 0.002


class UnadmittedMessages:
    """One queue's Celery messages that no worker has moved, for lack of a worker or of room."""

    def __init__(self, settings: ClientSettings, queue: str, max_input_bytes: int) -> None:
        self._keys = Keys(queue)
        self._own = Connection(settings.redis_url, queue)
        self._retry_s = settings.redis_retry_s
        self._backlog = Backlog(settings, self._keys, self._own, self._retry_s)
        note = self._backlog.note()
        self._broker, self._lists = self._backlog.broker(note), Lists(queue, note.naming)
        self._rules = Rules(max_input_bytes, TaskNames(note.celery_tasks))
        self._mover = secrets.token_hex(8)

    def close(self) -> None:
        self._own.close()
        self._backlog.close()

    def tasks(self) -> Iterator[CeleryTask]:
        """In the order in which they would be admitted."""
        for step in self._lists.steps:
            # The list's length leaves out the page that a worker may have set aside.
            limit = self._call(self._lists.length(step)) + MAX_TASKS
            done, count = 0, 1  # The first tell how many fit a page.
            while done < limit and (page := self._call(self._lists.peek(step, done, count))):
                yield from filter(None, map(self._read, page))
                done += len(page)
                largest = max(len(one.message) for one in page)
                count = max(1, min(2 * count, MAX_TASKS, MAX_BYTES // (largest + 1)))

    def cancel(self, is_unwanted: Callable[[CeleryTask], bool]) -> int:
        """End the unwanted ones as cancelled, and return their count. A worker tells their callers.

        Redis cannot take many items from the middle of a list, so each list goes round once, by
        the steps that a worker moves messages in. The others come back in their order.
        """
        set_aside = self._take(0, 0)  # By a worker that has died.
        self._call(self._lists.release(self._mover, [*range(len(set_aside))]))
        return sum(self._cancel_in(step, is_unwanted) for step in self._lists.steps)

    def _cancel_in(self, step: int, is_unwanted: Callable[[CeleryTask], bool]) -> int:
        cancelled, taken = 0, self._take(step, 1)  # From here on, no worker moves messages.
        left = self._call(self._lists.length(step))
        while taken:
            unwanted, kept = [], []
            for place, task in enumerate(map(self._read, taken)):
                if task and is_unwanted(task):
                    unwanted.append(task if task.fault else task._replace(input=b""))
                else:
                    kept.append(place)
            cancelled += self._end(unwanted)
            self._call(self._lists.release(self._mover, kept, to_back=True))
            taken = self._take(step, left)
            left -= len(taken)
        self._call(self._lists.release(self._mover, []))
        return cancelled

    def _take(self, step: int, limit: int) -> list[Taken]:
        take = self._lists.take(self._mover, _LEASE_S, limit, step)
        while (taken := self._call(take)) is None:
            time.sleep(_BUSY_S)
        return taken

    def _end(self, tasks: list[CeleryTask]) -> int:
        call = partial(self._own.call, retry_s=self._retry_s)
        verdicts = celery_tasks.admit(self._keys, tasks, call, cancel=True).verdicts
        return len(verdicts) - verdicts.count("known")

    def _read(self, taken: Taken) -> CeleryTask | None:
        """None for a message that waits in a shared list for Celery's workers."""
        message, names = read_message(taken, self._rules), self._rules.names
        return None if names.patterns and not names.include(message.name) else message.task

    def _call(self, call: Call[T]) -> T:
        return self._broker.call(call, self._retry_s)
