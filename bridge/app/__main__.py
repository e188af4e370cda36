"""The process of the Celery app: import it, then conclude tasks until the worker is gone."""

import logging
import os
import re
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from celery import Celery
from celery.app.utils import find_app
from kombu.utils import json

from ...base.errors import StartError, first_line
from ...config import Settings
from ..app_profile import AppProfile, read_profile
from ..logs import silence_celery
from ..messages import Request
from ..results.canvas import Canvas
from ..results.outcomes import Outcome
from ..servers import OUTAGES, Server, Servers
from .messages import Answer, Conclude, Load

_VARIABLES = {
    "celery_broker_url": ("CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL"),
    "celery_result_backend": ("CELERY_RESULT_BACKEND",),
}
_URL = re.compile(r"(?<=://)\S+")


class _CallbackErrors(logging.Handler):
    """Notes what error callbacks raise, which Celery tells only to its log."""

    def __init__(self) -> None:
        super().__init__()
        self.types: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.funcName == "_call_task_errbacks":
            self.types.append(type(record.exc_info[1]).__name__)


def main() -> None:
    # A service manager signals every process, but the worker has its last results to deliver.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    worker = Connection(int(sys.argv.pop()))
    os.set_inheritable(worker.fileno(), False)
    load = msgspec.msgpack.decode(worker.recv_bytes(), type=Load)
    settings = Settings(
        redis_url=load.redis_url,
        celery_broker_url=load.broker_url,
        celery_result_backend=load.backend_url,
    )
    silence_celery()
    try:
        app = _import_app(load.app, settings)
        profile = load.profile or read_profile(app, settings)
        _point_at_servers(app, settings, profile)
    except BaseException as error:
        # An error of the app's may quote a URL with its password.
        reason = f"cannot import celery_app {load.app}: {_URL.sub('...', first_line(error))}"
        if isinstance(error, StartError):
            reason = f"cannot serve celery_app {load.app}: {error}"
        worker.send_bytes(msgspec.msgpack.encode(Answer(reason)))
        return
    logging.getLogger("celery.task").addHandler(logging.StreamHandler())
    logging.getLogger("celery.backends.base").addHandler(failed := _CallbackErrors())
    canvas, answer = Canvas(app), Answer(profile=profile)
    with suppress(EOFError, ConnectionError):
        while True:
            worker.send_bytes(msgspec.msgpack.encode(answer))
            asked = msgspec.msgpack.decode(worker.recv_bytes(), type=Conclude)
            answer = _conclude(canvas, asked)
            answer.callback_errors, failed.types = failed.types, []


def _import_app(name: str, settings: Settings) -> "Celery[Any]":
    """The app with its tasks, as `celery -A` finds them."""
    for setting in _VARIABLES:
        if url := getattr(settings, setting):  # The app's modules may use it as they are imported.
            _outrank(setting, Server(setting, url, settings.redis_url))
    sys.path.insert(0, os.getcwd())
    app = find_app(name)
    if not isinstance(app, Celery):
        raise TypeError(f"it must be a Celery app, not a {type(app).__name__}")
    app.set_default()
    app.loader.import_default_modules()
    app.finalize()
    return app


def _point_at_servers(app: "Celery[Any]", settings: Settings, profile: AppProfile) -> None:
    servers = Servers(settings, profile)
    _outrank("celery_broker_url", servers.broker)
    _outrank("celery_result_backend", servers.backend)
    app.conf.update(servers.conf(), task_always_eager=False, result_accept_content=["json"])
    # A backend that has been used has kept the settings of before.
    app._backend_cache = app._local.backend = None  # type: ignore[attr-defined]
    app.backend_cls = servers.backend.celery_url


def _outrank(setting: str, server: Server) -> None:
    """Celery prefers these variables to whatever an app's code says."""
    os.environ.update(dict.fromkeys(_VARIABLES[setting], server.celery_url))


def _conclude(canvas: Canvas, asked: Conclude) -> Answer:
    task_id, request, outcome = json.loads(asked.task)
    try:
        broken = canvas.conclude(task_id, Request(**request), Outcome(*outcome), asked.origin)
    except OUTAGES as error:
        return Answer(type(error).__name__, is_outage=True)
    return Answer(broken or "")


if __name__ == "__main__":
    main()
