"""Sends Celery events, in order, from one thread. They are for watching: none holds up a task,
and those that meet an outage are dropped.

No event has `utcoffset` or `clock`. With them, a Flower in another time zone shifts every time.
"""

import os
import platform
import time
from collections import deque
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

import msgspec
from celery import Celery
from celery.events.event import get_exchange
from kombu import Connection, Producer

from .loops import Loop

Event = dict[str, Any]

HEARTBEAT_S = 2.0
_GATHER_S = 0.05
_MOST_IN_A_MESSAGE, _MOST_WAITING = 3000, 10_000


class Events(Loop):
    def __init__(self, app: "Celery[Any]", hostname: str) -> None:
        super().__init__("events")
        self._app = app
        self._hostname = hostname
        self._connection: Connection | None = None
        self._waiting: deque[Callable[[], Iterable[Event]]] = deque(maxlen=_MOST_WAITING)
        self._identity = {
            "freq": HEARTBEAT_S,
            "pid": os.getpid(),
            "sw_ident": "jitney",
            "sw_ver": version("jitney"),
            "sw_sys": platform.system(),
        }

    def later(self, make: Callable[[], Iterable[Event]]) -> None:
        """From any thread: have events made and sent in this one."""
        self._waiting.append(make)

    def event(self, kind: str, at: float, **fields: Any) -> Event:
        return {"type": kind, "hostname": self._hostname, "timestamp": at, **fields}

    def announce(self, kind: str, active: int, processed: int) -> None:
        """Send worker-online, worker-heartbeat or worker-offline."""
        load = [round(average, 2) for average in os.getloadavg()]
        figures = {"active": active, "processed": processed, "loadavg": load}
        event = self.event(f"worker-{kind}", time.time(), **self._identity, **figures)
        self.later(lambda: [event])

    def turn(self) -> None:
        while not (self._waiting or self._stopping.wait(_GATHER_S)):
            pass
        self._send_waiting()
        self._stopping.wait(_GATHER_S)

    def finish(self) -> None:
        self._send_waiting()
        self._disconnect()

    def _send_waiting(self) -> None:
        gathered: list[Event] = []
        for make in [self._waiting.popleft() for _ in range(len(self._waiting))]:
            for event in make():
                if event["type"].startswith("task-"):
                    gathered.append(event)
                else:
                    self._send_tasks(gathered)
                    self._send(event["type"].replace("-", "."), event)
            if len(gathered) >= _MOST_IN_A_MESSAGE:
                self._send_tasks(gathered)
        self._send_tasks(gathered)

    def _send_tasks(self, gathered: list[Event]) -> None:
        if gathered:
            self._send("task.multi", gathered)
            gathered.clear()

    def _send(self, routing_key: str, body: Event | list[Event]) -> None:
        connection = self._connection = self._connection or self._app.connection_for_write()
        try:
            Producer(connection.default_channel, get_exchange(connection)).publish(
                msgspec.json.encode(body),
                routing_key,
                content_type="application/json",
                content_encoding="utf-8",
                headers={"hostname": self._hostname},
            )
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.collect()
