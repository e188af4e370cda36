"""A Celery app's broker and result backend, as jitney's URLs.

Celery's own parsers read them. Their errors may quote a password, so none is ever passed on.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from ssl import VerifyMode
from typing import Any
from urllib.parse import quote, urlencode

from celery import Celery
from kombu.utils.url import url_to_parts

from ..base.errors import StartError
from ..broker.redis.url import RedisUrl

_REDIS = ("redis", "rediss", "redis+socket", "sentinel")
_SCHEME = re.compile(r"[\w+-]{1,40}(?=://|$)")
_OUTRANKING = {"broker_url": "celery_broker_url", "result_backend": "celery_result_backend"}


def broker_of(app: "Celery[Any]") -> str | None:
    """None if the app names none that another process could send to. Raises StartError."""
    conf: Any = app.conf
    if conf.broker_read_url != conf.broker_write_url:
        raise _refusal("broker_url", "is split into broker_read_url and broker_write_url")
    if conf.broker_read_url in (None, "", "memory://"):
        return None
    return _translate("broker_url", conf.broker_read_url, lambda: _broker(app))


def backend_of(app: "Celery[Any]") -> str | None:
    """None if the app names none. Raises StartError."""
    named = app.backend_cls or app.conf.result_backend
    if named in (None, "", "disabled"):
        return None
    return _translate("result_backend", named, lambda: _backend(app))


def _translate(setting: str, named: object, read: Callable[[], str]) -> str:
    first = named[0] if isinstance(named, list | tuple) else named
    scheme = _SCHEME.match(first) if isinstance(first, str) else None
    if not scheme or scheme[0] not in _REDIS:
        kind = scheme[0] if scheme and "://" in str(first) else "something else"
        raise _refusal(setting, f"is not Redis but {kind}")
    try:
        RedisUrl(url := read())
    except StartError:
        raise
    except Exception:
        raise _refusal(setting, "has a port, a database or an option that cannot be used") from None
    return url


def _broker(app: "Celery[Any]") -> str:
    broker: Any = app.connection_for_read()
    params = {
        "host": broker.hostname,
        "port": broker.port,
        "db": broker.virtual_host,
        "username": broker.userid,
        "password": broker.password,
        "credential_provider": broker.credential_provider,
    }
    if broker.uri_prefix:
        socket = url_to_parts(broker.hostname)
        params |= {"path": f"/{socket.path}", "db": socket.query.get("virtual_host")}
        params |= {"username": socket.username, "password": socket.password}
    if broker.transport_cls == "sentinel":
        sentinels = [url_to_parts(url) for url in broker.alt]
        params["hosts"] = [{"host": one.hostname, "port": one.port} for one in sentinels] or [
            params
        ]
    elif len(broker.alt) > 1:
        raise _refusal("broker_url", "lists servers to fail over to, and a worker reads only one")
    tls = broker.ssl if isinstance(broker.ssl, Mapping) and broker.ssl else None
    return _url("broker_url", params, tls, broker.transport_options)


def _backend(app: "Celery[Any]") -> str:
    backend: Any = app.backend
    params = backend.connparams
    tls = None
    if issubclass(params.get("connection_class", object), backend.redis.SSLConnection):
        tls = {name: value for name, value in params.items() if name.startswith("ssl_")}
    return _url("result_backend", params, tls, app.conf.result_backend_transport_options)


def _url(
    setting: str,
    params: Mapping[str, Any],
    tls: Mapping[str, Any] | None,
    transport_options: Mapping[str, Any],
) -> str:
    """The URL for redis-py's arguments, with those of each Sentinel under `hosts`."""
    if params.get("credential_provider"):
        raise _refusal(setting, "logs in through a credential_provider")
    user, password = (quote(params.get(part) or "", "") for part in ("username", "password"))
    login = f"{user}:{password}@" if user or password else ""
    database = int(str(params.get("db") or "").strip("/") or 0)
    if "path" in params:
        return f"unix://{login}{quote(params['path'])}?db={database}"
    query = {name: value for name, value in (tls or {}).items() if value is not None}
    if isinstance(checks := query.get("ssl_cert_reqs"), int):
        query["ssl_cert_reqs"] = VerifyMode(checks).name.removeprefix("CERT_").lower()
    scheme = "redis" if tls is None else "rediss"
    if "hosts" in params:
        service = quote(transport_options["master_name"], "")
        asking = transport_options.get("sentinel_kwargs") or {}
        query |= {f"sentinel_{p}": asking[p] for p in ("username", "password") if asking.get(p)}
        url = f"{scheme}+sentinel://{login}{_hosts(params['hosts'], 26379)}/{service}/{database}"
    else:
        url = f"{scheme}://{login}{_hosts([params], 6379)}/{database}"
    return f"{url}?{urlencode(query)}" if query else url


def _hosts(servers: Sequence[Mapping[str, Any]], usual_port: int) -> str:
    return ",".join(address(s["host"] or "127.0.0.1", s["port"] or usual_port) for s in servers)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _refusal(setting: str, fault: str) -> StartError:
    return StartError(
        f"Celery's {setting} {fault}; have the app use one Redis, or set {_OUTRANKING[setting]}"
    )
