"""Receives Celery's inspect and control commands, and answers every one, if only with an error."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from celery import Celery

from ...base.errors import BrokerUnavailable, JitneyError, first_line
from ..logs import warn_once
from ..loops import Loop
from ..previews import shorten
from ..servers import OUTAGES

Command = Callable[..., Any]

_LISTEN_S = 1.0
_LOST: tuple[type[Exception], ...] = (KeyError, *OUTAGES)


class Mailbox(Loop):
    """The thread that listens for commands, and runs one at a time."""

    def __init__(self, app: "Celery[Any]", hostname: str, commands: Mapping[str, Command]) -> None:
        super().__init__("control")
        self._app = app
        self._hostname = hostname
        self._commands = commands

    def turn(self) -> None:
        connection = self._app.connection_for_read()
        try:
            control: Any = self._app.control
            mailbox = control.mailbox(connection)
            node = mailbox.Node(self._hostname, channel=connection.default_channel)
            node.handle = self._handle

            def on_message(body: Any, message: Any) -> None:
                with contextlib.suppress(KeyError):  # It is no command.
                    node.handle_message(body, message)

            node.listen(callback=on_message)
            self._recovered()
            while not self._stopping.is_set():
                try:
                    connection.drain_events(timeout=_LISTEN_S)
                except TimeoutError:
                    continue
                except _LOST:
                    raise
                except Exception as error:  # kombu's decoders raise many kinds.
                    fix = 'if it came from an app, set its task_serializer to "json"'
                    warn_once("celery_command_unreadable", error_type=type(error).__name__, fix=fix)
        except KeyError:  # kombu's poller has lost its socket.
            raise BrokerUnavailable("the connection for control commands was lost") from None
        finally:
            connection.collect()

    def _handle(self, method: str, arguments: Mapping[str, Any]) -> Any:
        if method not in self._commands:
            warn_once("celery_command_ignored", command=str(method))  # Few ask for the answer.
            return {"error": shorten(f"a jitney worker has no command {method}")}
        try:
            return self._commands[method](**arguments)
        except JitneyError as error:
            return {"error": str(error)[:500]}
        except Exception as error:
            self._log.warning(
                "celery_command_failed", command=method, error_type=type(error).__name__
            )
            return {"error": shorten(first_line(error))}
