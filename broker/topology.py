"""Which server holds a queue: the one in the URL, Sentinel's primary, or a Cluster slot's owner.

Whatever the answer, the rest of the broker talks to one plain server.
"""

from typing import Any
from urllib.parse import unquote

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.crc import key_slot
from redis.retry import Retry
from redis.sentinel import Sentinel

from ..config import ConfigError

Address = tuple[str, int]

_SCHEMES = [f"{s}{kind}" for kind in ("", "+sentinel", "+cluster") for s in ("redis", "rediss")]
_ASK_TIMEOUT_S = 1.0


class Topology:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.strip().partition("://")
        base, _, self.kind = scheme.lower().partition("+")
        if scheme.lower() not in (*_SCHEMES, "unix"):
            schemes = ", ".join(f"{known}://" for known in _SCHEMES)
            raise ConfigError(f"redis_url must start with one of {schemes} or unix://")
        rest, _, query = rest.partition("?")
        netloc, slash, path = rest.partition("/")
        login, at, hosts = netloc.rpartition("@")
        self.shown = f"{scheme}://{hosts}{slash}{path}"
        """The URL without its secrets."""
        self._service = ""
        if self.kind == "sentinel":
            self._service, _, path = path.partition("/")
            if not self._service:
                raise ConfigError("redis_url must name the service: redis+sentinel://HOSTS/SERVICE")
        try:
            if base != "unix" and not (path.strip("/") or "0").isdigit():
                raise ValueError(path)
            seeds: list[dict[str, Any]] = [
                parse_url(f"{base}://{login}{at}{host}/{path}?{query}")
                for host in (hosts.split(",") if self.kind else [hosts])
            ]
        except ValueError:
            # The cause may quote part of a password that was not percent-encoded.
            raise ConfigError(
                "redis_url is malformed: check its port, database number and options, "
                "and percent-encode the password"
            ) from None

        port = 26379 if self.kind == "sentinel" else 6379
        self._seeds = [(seed.get("host", "localhost"), seed.get("port", port)) for seed in seeds]
        self._sentinel_login = {
            name: seeds[0].pop(f"sentinel_{name}", None) for name in ("username", "password")
        }
        self.options: dict[str, Any] = {
            "socket_timeout": 5.0,
            "socket_connect_timeout": 2.0,
            **seeds[0],
            # redis-py's own retries would repeat writes, and replies must keep one shape.
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "decode_responses": False,
        }
        try:
            redis.ConnectionPool(**self.options).make_connection()
        except (TypeError, redis.RedisError) as error:
            raise ConfigError(f"redis_url has an option that cannot be used: {error}") from None

    def locate(self, queue: str) -> Address | None:
        """Where the queue is now; None if the URL itself says. May raise a RedisError."""
        if self.kind == "cluster":
            slot = key_slot(queue.encode())
            for first, last, address in self._slots():
                if first <= slot <= last:
                    return address
            raise redis.ConnectionError(f"no node serves slot {slot}")
        return self._primary() if self.kind else None

    def primaries(self) -> list[Address | None]:
        if self.kind == "cluster":
            return list({address: None for _, _, address in self._slots()})
        return [self.locate("")]

    def _primary(self) -> Address:
        asking = self._asking() | self._sentinel_login | {"db": 0}
        sentinels = Sentinel([], sentinel_kwargs={})
        sentinels.sentinels = [self._ask(seed, asking) for seed in self._seeds]
        try:
            host, port = sentinels.discover_master(unquote(self._service))
            # It has moved the one that answered to the front; keep it there.
            first = sentinels.sentinels[0].get_connection_kwargs()
            self._seeds = sorted(self._seeds, key=lambda s: s != (first["host"], first["port"]))
            return host, port
        except redis.ConnectionError:
            raise redis.ConnectionError(
                f"no Sentinel names a primary for {self._service}"
            ) from None
        finally:
            for sentinel in sentinels.sentinels:
                sentinel.close()

    def _slots(self) -> list[tuple[int, int, Address]]:
        for seed in (seeds := self._seeds):
            try:
                with self._ask(seed, self._asking()) as node:
                    ranges = node.execute_command("CLUSTER", "SLOTS")
            except (redis.ConnectionError, redis.TimeoutError):
                if seed == seeds[-1]:
                    raise
                continue
            nodes = [
                [((host or b"").decode() or seed[0], port) for host, port, *_ in entry[2:]]
                for entry in ranges
            ]
            # Remember every node, and ask another next time: this one's view may be stale.
            others = [other for known in (seeds, *nodes) for other in known if other != seed]
            self._seeds = [*dict.fromkeys(others), seed]
            return [(r[0], r[1], owners[0]) for r, owners in zip(ranges, nodes, strict=True)]
        return []

    def _asking(self) -> dict[str, Any]:
        timeouts = ("socket_timeout", "socket_connect_timeout")
        return self.options | dict.fromkeys(timeouts, _ASK_TIMEOUT_S)

    @staticmethod
    def _ask(address: Address, options: dict[str, Any]) -> redis.Redis:
        options = options | {"host": address[0], "port": address[1]}
        return redis.Redis.from_pool(redis.ConnectionPool(**options))
