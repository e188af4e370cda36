"""Sends Celery events. They are only for watching, so those that meet an outage are dropped.

No event has `utcoffset` or `clock`. With them, a Flower in another time zone shifts every time.
"""

import os
import platform
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

import msgspec
from celery import Celery
from celery.events.event import get_exchange
from kombu import Connection, Producer

from ...base.errors import BrokerUnavailable
from ..loops import Loop

Event = dict[str, Any]

HEARTBEAT_S = 2.0
_LAG_S = 0.05
"""Flower puts a task under the worker that it last heard of it from. So what a task's worker has
to tell lags behind the task-received of the bridge that moved its message."""
_MAX_IN_A_MESSAGE, _MAX_WAITING = 3000, 10_000
_MAX_BYTES = 64 * 2**20
"""The limit on the inputs and outputs that waiting notes keep in memory."""
_MAX_TURN_S = 5


class Publisher:
    """A connection for events. The threads that share it take turns."""

    def __init__(self, app: Callable[[], "Celery[Any]"], hostname: str) -> None:
        self._app = app
        self._hostname = hostname
        self._connection: Connection | None = None
        self._turn = threading.Lock()

    def send(self, routing_key: str, body: Event | list[Event]) -> None:
        if not self._turn.acquire(timeout=_MAX_TURN_S):  # Or all would time out in turn.
            raise BrokerUnavailable("Celery's broker takes no events")
        try:
            self._send(routing_key, body)
        finally:
            self._turn.release()

    def _send(self, routing_key: str, body: Event | list[Event]) -> None:
        app = self._app()
        connection = self._connection = self._connection or app.connection_for_write()
        try:
            exchange = get_exchange(connection, app.conf.event_exchange)
            Producer(connection.default_channel, exchange).publish(
                msgspec.json.encode(body),
                routing_key,
                content_type="application/json",
                content_encoding="utf-8",
                headers={"hostname": self._hostname},
            )
        except BaseException:
            self._connection = None
            connection.collect()
            raise


class Events(Loop):
    """The thread that makes events from notes, and sends them. Old notes make room for new."""

    def __init__(self, app: Callable[[], "Celery[Any]"], hostname: str) -> None:
        """Notes may come before the broker is known, so `app` is called only to send."""
        super().__init__("events")
        self._hostname = hostname
        self._publisher = Publisher(app, hostname)
        self.at_once = Publisher(app, hostname)
        """For other threads, whose events must not wait for this one."""
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Callable[[], Iterable[Event]], int]] = deque()
        self._bytes = 0
        self._identity = {
            "freq": HEARTBEAT_S,
            "pid": os.getpid(),
            "sw_ident": "jitney",
            "sw_ver": version("jitney"),
            "sw_sys": platform.system(),
        }

    def later(self, make: Callable[[], Iterable[Event]], weight: int = 0) -> None:
        """From any thread: have events made and sent in this one. `make` holds `weight` bytes."""
        with self._lock:
            while len(self._waiting) >= _MAX_WAITING or (weight and self._bytes >= _MAX_BYTES):
                self._bytes -= self._waiting.popleft()[1]
            self._waiting.append((make, weight))
            self._bytes += weight

    def event(self, kind: str, at: float, **fields: Any) -> Event:
        return {"type": kind, "hostname": self._hostname, "timestamp": at, **fields}

    def announce(self, kind: str, active: int, processed: int) -> None:
        """Send worker-online, worker-heartbeat or worker-offline."""
        load = [round(average, 2) for average in os.getloadavg()]
        figures = {"active": active, "processed": processed, "loadavg": load}
        event = self.event(f"worker-{kind}", time.time(), **self._identity, **figures)
        self.later(lambda: [event])

    def turn(self) -> None:
        while not (self._waiting or self._stopping.wait(_LAG_S)):
            pass
        due = len(self._waiting)
        self._stopping.wait(_LAG_S)
        self._send(due)

    def finish(self) -> None:
        self._send(len(self._waiting))

    def _send(self, due: int) -> None:
        gathered: list[Event] = []
        with self._lock:
            notes = [self._waiting.popleft() for _ in range(min(due, len(self._waiting)))]
            self._bytes -= sum(weight for _, weight in notes)
        for make, _ in notes:
            for event in make():
                if event["type"].startswith("task-"):
                    gathered.append(event)
                else:
                    self._send_tasks(gathered)
                    self._publisher.send(event["type"].replace("-", "."), event)
            if len(gathered) >= _MAX_IN_A_MESSAGE:
                self._send_tasks(gathered)
        self._send_tasks(gathered)

    def _send_tasks(self, gathered: list[Event]) -> None:
        if gathered:
            self._publisher.send("task.multi", gathered)
            gathered.clear()
