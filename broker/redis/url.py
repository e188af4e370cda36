"""Reads a Redis URL. No error quotes any part of one that could belong to a password."""

import re
from typing import Any
from urllib.parse import unquote

import redis
from redis.connection import parse_url

from ...config import ConfigError

Address = tuple[str, int]

_SCHEMES = [f"{s}{kind}" for kind in ("", "+sentinel", "+cluster") for s in ("redis", "rediss")]
_PARTS = re.compile(r"([^/?#]*)([^?#]*)\??([^#]*)(.*)", re.DOTALL)
_HOST = re.compile(r"([\w.%~-]*|\[[\w:.%-]+\])(:\d*)?")
_TEXT_OPTION = re.compile(
    r"host|port|path|(sentinel_)?(username|password)|client_name|lib_name|lib_version"
    r"|encoding|encoding_errors|decode_responses|ssl_\w+"
)
"""redis-py passes on any other option that it has no parser for, as text where an object is due."""
_TIMEOUTS = {"socket_timeout": 5.0, "socket_connect_timeout": 2.0}
_MAX_SHOWN = 4096
_ENCODE = "percent-encode the password, as in %23 for #, %2F for /, %3F for ? and %40 for @"


class RedisUrl:
    """The servers that a Redis URL names, and the options to connect to them with.

    A URL that can be read in two ways is refused, with a ConfigError that names `setting`.
    """

    def __init__(self, url: str, setting: str = "redis_url") -> None:
        scheme, _, rest = url.strip().partition("://")
        self.base, _, self.kind = scheme.lower().partition("+")
        if scheme.lower() not in (*_SCHEMES, "unix"):
            schemes = ", ".join(f"{known}://" for known in _SCHEMES)
            raise ConfigError(f"{setting} must start with one of {schemes} or unix://")
        netloc, path, query, fragment = _PARTS.findall(rest)[0]
        # If so, what looks like the next option may be the rest of a password.
        is_secret = "@" in query or "password=" in query
        names = [field.partition("=") for field in query.split("&") if field]
        if (
            ("@" in path and (netloc or self.base != "unix"))
            or "@" in fragment
            or (is_secret and (fragment or any("@" in n or not equals for n, equals, _ in names)))
        ):
            raise ConfigError(f"{setting} can be read in two ways; {_ENCODE}")

        login, at, hosts = netloc.rpartition("@")
        hosts = "" if self.base == "unix" else hosts
        self.shown = f"{scheme}://{hosts}{path}"
        """The URL without its secrets."""
        self.service = ""
        if self.kind == "sentinel":
            service, slash, database = path[1:].partition("/")
            self.service, path = unquote(service), slash + database
            if not service:
                raise ConfigError(
                    f"{setting} must name the service: redis+sentinel://HOSTS/SERVICE"
                )
        try:
            url.encode()
            if len(self.shown) > _MAX_SHOWN:
                raise ValueError
            seeds = [
                self._read_one(login + at, host, path, query)
                for host in (hosts.split(",") if self.kind else [hosts])
            ]
        except ValueError:  # Its message may quote part of a password.
            raise ConfigError(
                f"{setting} is malformed: check its port, host, database number and options, "
                "and percent-encode the password"
            ) from None

        port = 26379 if self.kind == "sentinel" else 6379
        self.seeds: list[Address] = [
            (s.get("host", "localhost"), s.get("port", port)) for s in seeds
        ]
        self.sentinel_login = {
            name: seeds[0].pop(f"sentinel_{name}", None) for name in ("username", "password")
        }
        # Replies must keep one shape, whatever the URL asks for.
        fixed = {"encoding": "utf-8", "protocol": 2, "decode_responses": False}
        self.options: dict[str, Any] = _TIMEOUTS | seeds[0] | fixed
        if fault := _why_unusable(self.options):
            advice = f"check their names and values, and {_ENCODE}" if is_secret else fault[:200]
            raise ConfigError(f"{setting} has an option that cannot be used: {advice}")

    def _read_one(self, login: str, host: str, path: str, query: str) -> dict[str, Any]:
        """One server's options. Raises ValueError for what would fail only on connecting."""
        is_unix = self.base == "unix"
        if not (is_unix or (_HOST.fullmatch(host) and (path.strip("/") or "0").isdecimal())):
            raise ValueError
        options: dict[str, Any] = parse_url(f"{self.base}://{login}{host}{path or '/'}?{query}")
        options.get("host", "").encode("idna")
        if not options.get("path" if is_unix else "host", "").isprintable():
            raise ValueError
        return options


def _why_unusable(options: dict[str, Any]) -> str:
    for name, value in options.items():
        if isinstance(value, str) and not _TEXT_OPTION.fullmatch(name):
            return f"a URL cannot set {name!r}"
        if name in (*_TIMEOUTS, "socket_read_size") and not 0 < value <= 1e9:
            return f"{name} must be above 0 and at most 1e9"
    try:
        redis.ConnectionPool(**options).make_connection()
    except (TypeError, ValueError, redis.RedisError) as error:
        return str(error)
    return ""
