"""Moves one queue's messages from Celery's lists through admission.

Set aside, admit, release: each step is safe to repeat, so a kill between two loses nothing.
"""

import secrets
import time
from collections.abc import Callable, Iterator

from ..base.errors import QueueFull
from ..broker.celery import tasks as celery_tasks
from ..broker.celery.lists import WAIT_S, Lists, Taken, has_room
from ..broker.keys import Keys
from ..broker.redis.calls import MAX_BYTES
from ..config import WorkerConfig
from .lists.shared_lists import SharedLists
from .logs import warn_once
from .loops import Loop
from .messages import Message, Rules, read_message
from .previews import shorten
from .servers import Servers
from .task_names import TaskNames
from .watch import Sleeper, Watch

_MAX_LEASE_S = 2.0
"""Taking over from a mover that is only slow does no harm, so it need not wait a whole lease."""
_BUSY_S, _FULL_S = 0.02, 0.05
_GATHER_S = 0.003
"""A page costs as much as many of its messages. So while they come faster than they can be moved
singly, the next page is given this long to fill. A lone message never waits, nor does a backlog."""
_FIX = "name the tasks that the handler stands for in celery_tasks; others need a Celery worker"


class Intake(Loop):
    """The thread that moves one queue's messages, while the queue is open and has room."""

    def __init__(
        self,
        queue: str,
        config: WorkerConfig,
        servers: Servers,
        watch: Watch,
        names: TaskNames,
        is_open: Callable[[], bool],
        received: Callable[[str, list[Message], float], None],
    ) -> None:
        super().__init__("intake", queue=queue)
        self._keys = Keys(queue)
        self._own, self._broker = servers.own[queue], servers.broker.connection
        self._lists = Lists(queue, servers.profile.naming)
        self._watch, self._sleeper = watch, Sleeper(self._lists.keys)
        self._shared = self._share() if names.patterns else None
        self._mover = secrets.token_hex(8)
        self._lease_s = min(config.settings.lease_s, _MAX_LEASE_S)
        max_input_bytes, has_app = config.queues[queue].max_input_bytes, config.settings.celery_app
        self._rules = Rules(max_input_bytes, names, servers.profile, calls_errbacks=bool(has_app))
        self._first_name = ""
        self._is_open = is_open
        self._received = received
        self._room = 0
        self._returned = 0
        """Messages at the front whose tenants have no room. The next page looks past them."""

    def turn(self) -> None:
        if self._is_open() and self._room <= 0:
            self._room = celery_tasks.admit(self._keys, [], self._own.call).room
        if self._room <= 0 or not self._is_open():
            self._stopping.wait(_FULL_S)
            return
        limit = self._room + self._returned
        if self._shared:
            taken = self._shared.take(self._mover, self._lease_s, limit)
        else:
            taken = self._broker.call(self._lists.take(self._mover, self._lease_s, limit))
        if taken is None:
            self._stopping.wait(_BUSY_S)
        elif taken:
            self._move(taken)
            self._sleeper.worked_at = time.monotonic()
            if len(taken) > 1 and not self._shared and has_room(taken, limit):
                self._stopping.wait(_GATHER_S)
        elif self._shared and self._shared.has_more:
            pass
        elif self._shared and self._shared.holds_others:  # They would end a wait in Redis at once.
            self._stopping.wait(_FULL_S)
        else:
            self._await_messages()

    def _await_messages(self) -> None:
        with self._watch.place_for(self._sleeper) as may_wait:
            try:
                if may_wait:
                    self._broker.call(self._lists.wait())
                else:
                    self._watch.sleep(self._sleeper)
            except QueueFull:  # At its maxmemory, Redis refuses even to wait.
                self._stopping.wait(WAIT_S)

    def _share(self) -> SharedLists:
        def is_ours(taken: Taken) -> bool:
            return self._is_ours(read_message(taken, self._rules))

        return SharedLists(self._lists, self._broker, is_ours)

    def _is_ours(self, message: Message) -> bool:
        """If so, it is run or refused. If not, it stays in its list for a Celery worker."""
        names, name = self._rules.names, message.name
        if names.patterns and not names.include(name):
            why = "it is not in celery_tasks"
        elif message.is_defined and self._is_a_second_name(name):
            why = f"the queue's first task was {self._first_name}, and it has no celery_tasks"
        else:
            return True
        warn_once("celery_task_left", queue=self._keys.queue, task=name, reason=why, fix=_FIX)
        return False

    def _is_a_second_name(self, name: str) -> bool:
        """Redis keeps the first, or a restart would take a waiting stray task for the first."""
        if self._rules.names.are_known or not name:
            return False
        if not self._first_name:
            *_, first = self._own.pipeline(celery_tasks.first_name(self._keys, shorten(name)))
            self._first_name = first.decode()
        return shorten(name) != self._first_name

    def _move(self, taken: list[Taken]) -> None:
        verdicts: dict[int, str] = {}
        for page in self._read(taken):
            verdicts |= zip(page, self._admit([*page.values()]), strict=True)
        if refused := [*verdicts.values()].count("refused"):
            self._log.warning("celery_messages_refused", count=refused)
        if len(verdicts) < len(taken) and not self._shared:
            self._shared = self._share()
        returning = [at for at in range(len(taken)) if verdicts.get(at, "full") == "full"]
        self._broker.call(self._lists.release(self._mover, returning))
        self._returned = len(returning) if self._room > 0 else 0
        if len(returning) == len(taken):
            self._stopping.wait(2 * _FULL_S)

    def _read(self, taken: list[Taken]) -> Iterator[dict[int, Message]]:
        """Ours, by their places. A page at a time, since one may unpack to many megabytes."""
        page, weight = {}, 0
        for at, one in enumerate(taken):
            if not self._is_ours(message := read_message(one, self._rules)):
                continue
            page[at] = message
            self._remark_on(message)
            if (weight := weight + message.task.weight) >= MAX_BYTES:
                yield page
                page, weight = {}, 0
        if page:
            yield page

    def _remark_on(self, message: Message) -> None:
        """Log what the message's sender would otherwise not hear of."""
        queue, names, name = self._keys.queue, self._rules.names, message.name
        if message.task.fault:
            if not names.include(name):
                warn_once("celery_task_refused", queue=queue, task=name, see="jitney dead list")
            return
        if message.has_time_limit:
            warn_once("celery_option_ignored", queue=queue, task=name, option="time_limit")
        if self._is_a_second_name(name):
            first = self._first_name
            warn_once("celery_queue_shared", queue=queue, task=name, also=first, fix=_FIX)

    def _admit(self, messages: list[Message]) -> list[str]:
        began, tasks = time.time(), [message.task for message in messages]
        self._room, verdicts = celery_tasks.admit(self._keys, tasks, self._own.call)
        new = [m for m, v in zip(messages, verdicts, strict=True) if v in ("taken", "refused")]
        if new:
            self._received(self._keys.queue, new, began)
        return verdicts
