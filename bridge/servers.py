"""Celery's broker and result backend: where jitney's settings say, or else where the app does."""

import math
import socket
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

import kombu
import msgspec
from celery import Celery
from kombu.exceptions import OperationalError
from kombu.transport.redis import get_redis_error_classes

from ..base.errors import JitneyError, StartError
from ..broker.redis.connection import Connection, Connections
from ..broker.redis.errors import RedisNotReady
from ..broker.redis.server_check import check_server
from ..broker.redis.url import RedisUrl
from ..config import ConfigError, QueueSettings, Settings
from .app_profile import AppProfile
from .app_urls import address
from .logs import warn_once

# kombu counts a KeyError as a lost connection, which here would hide bugs and bad signatures.
_THROUGH_KOMBU = {kind for kinds in get_redis_error_classes() for kind in kinds} - {KeyError}
OUTAGES: tuple[type[Exception], ...] = (JitneyError, OperationalError, *_THROUGH_KOMBU)
"""What a call to Redis may raise, through jitney, kombu or Celery."""

_TIMEOUTS = {"socket_timeout": 5.0, "socket_connect_timeout": 2.0}
# The wait for commands sends nothing, so only the kernel can notice that the broker has vanished.
_KEEPALIVE = {
    getattr(socket, name): value
    for name, value in {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}.items()
    if hasattr(socket, name)
}


class Expiry(NamedTuple):
    """How long the backend keeps one queue's results, in whole seconds. 0 is for ever."""

    result_s: int
    failure_s: int
    chord_s: int


class Server:
    """Celery's broker or its backend, by its jitney URL and as Celery spells it."""

    def __init__(self, setting: str, url: str | None, redis_url: str) -> None:
        self.setting = setting if url else "redis_url"
        self.url = url or redis_url
        try:
            parsed = RedisUrl(self.url, self.setting)
        except ConfigError as error:
            raise StartError(str(error)) from None
        if parsed.kind == "cluster":
            raise self._is_a_cluster()
        self.shown, self._parsed = parsed.shown, parsed
        self.connection = Connection(self.url)
        """All of the bridge's threads share it."""

        options = parsed.options
        hosts = [address(*seed) for seed in parsed.seeds]
        user, password = (quote(options.get(part) or "", "") for part in ("username", "password"))
        login, db = f"{user}:{password}@" if user or password else "", options.get("db", 0)
        self.tls: dict[str, Any] | None = None
        if parsed.base == "rediss":
            given = {name: value for name, value in options.items() if name.startswith("ssl_")}
            self.tls = {"ssl_cert_reqs": "required"} | given
        self.transport_options: dict[str, Any] = {}
        if "path" in options:
            self.celery_url = f"redis+socket://{login}{options['path']}?virtual_host={db}"
        elif parsed.kind == "sentinel":
            self.celery_url = ";".join(f"sentinel://{login}{host}/{db}" for host in hosts)
            asking_tls = {"ssl": True, **self.tls} if self.tls else {}
            self.transport_options = {
                "master_name": parsed.service,
                "sentinel_kwargs": _TIMEOUTS | parsed.sentinel_login | asking_tls,
            }
        else:
            self.celery_url = f"{parsed.base}://{login}{hosts[0]}/{db}"

    def database_on(self, other_url: str) -> int | None:
        """Its database, if it is the server that the other URL names."""
        is_same = _identity(self._parsed) == _identity(RedisUrl(other_url))
        return self._parsed.options.get("db", 0) if is_same else None

    def check(self, allow_volatile: bool) -> dict[str, str]:
        """Returns any warning to log. Raises StartError, or RedisNotReady while it is loading."""
        try:
            with closing(Connection(self.url)) as connection:
                return check_server(connection, allow_volatile)
        except RedisNotReady:
            raise
        except JitneyError as error:
            if "part of a Cluster" in str(error):
                raise self._is_a_cluster() from None
            raise StartError(f"{self.setting}: {error}") from None

    def _is_a_cluster(self) -> StartError:
        return StartError(
            f"Celery cannot use a Redis Cluster, which {self.setting} names, since its commands "
            "span slots; point celery_broker_url and celery_result_backend at a plain Redis"
        )


def _identity(url: RedisUrl) -> object:
    seeds = {("127.0.0.1" if host == "localhost" else host, port) for host, port in url.seeds}
    return url.base, url.kind, url.service, seeds, url.options.get("path")


class Servers:
    """Celery's broker and backend, and the Celery apps that talk to them."""

    def __init__(self, settings: Settings, profile: AppProfile) -> None:
        def server(setting: str, apps_setting: str, apps_url: str | None) -> Server:
            if apps_url:  # A profile has none where jitney's setting outranks it.
                return Server(f"Celery's {apps_setting}", apps_url, settings.redis_url)
            return Server(setting, getattr(settings, setting), settings.redis_url)

        self.profile = profile
        self.own = Connections(settings.redis_url)
        """To jitney's own Redis."""
        self.broker = server("celery_broker_url", "broker_url", profile.broker_url)
        self.backend = server("celery_result_backend", "result_backend", profile.backend_url)

    def expiry(self, queue: QueueSettings) -> Expiry:
        app = self.profile
        kept_s = app.result_expires_s, app.failure_expires_s
        if "result_ttl_s" in queue.model_fields_set:
            kept_s = queue.result_ttl_s, queue.result_ttl_s
        chord_s = app.chord_expires_s and max(app.chord_expires_s, kept_s[0])
        return Expiry(*(math.ceil(max(0, seconds)) for seconds in (*kept_s, chord_s)))

    def app(self) -> "Celery[Any]":
        """It connects on first use, and gives up at once: the bridge does its own retrying."""
        app = _App("jitney", backend=self.backend.celery_url, set_as_current=False, fixups=[])
        app.broker_at = self.broker.celery_url
        app.conf.update(self.conf(), task_routes=_warn_if_unrouted)
        return app

    @cached_property
    def delivery_app(self) -> "Celery[Any]":
        """One for all queues, since an app is slow to make. Each thread has its own backend."""
        return self.app()

    def conf(self) -> dict[str, Any]:
        """Celery's settings for these servers, but for their URLs."""
        broker, backend, app = self.broker, self.backend, self.profile
        return app.conf | dict(
            broker_use_ssl=broker.tls,
            broker_transport_options={
                "max_retries": 0,
                "socket_keepalive": True,
                "socket_keepalive_options": _KEEPALIVE,
                **_TIMEOUTS,
                **msgspec.structs.asdict(app.naming),
                **app.broker_options,
                **broker.transport_options,
            },
            redis_backend_use_ssl=backend.tls,
            result_backend_transport_options={
                "retry_policy": {"max_retries": 0},
                **app.backend_options,
                **backend.transport_options,
            },
            result_extended=app.result_extended,
            **{f"redis_{name}": seconds for name, seconds in _TIMEOUTS.items()},
        )


def _warn_if_unrouted(name: str, args: Any, kwargs: Any, options: dict[str, Any], **_: Any) -> None:
    """A router that chooses nothing. Celery asks it about each task that it sends."""
    if not options.keys() & {"queue", "routing_key"}:
        fix = "set celery_app to have its routes applied, or give the signature a queue"
        warn_once("celery_task_unrouted", task=str(name), sent_to="celery", fix=fix)


class _App(Celery):
    """Celery would let CELERY_BROKER_URL, which a handler may need, outrank the setting."""

    broker_at: str

    def connection_for_write(self, url: str | None = None, **options: Any) -> kombu.Connection:
        return super().connection_for_write(self.broker_at, **options)

    connection_for_read = connection_for_write
