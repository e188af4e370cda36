"""Whether a Redis server can serve jitney, and whether it keeps the tasks that it accepts."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...base.errors import JitneyError
from .calls import command
from .connection import Connection
from .errors import RedisNotReady, RedisRefuses

_OLDEST_REDIS = (7, 0)
_SAFE_LINES = "`appendonly yes` and `maxmemory-policy noeviction`"


class _Risk(NamedTuple):
    """One way in which a server can lose tasks, and the line of redis.conf that ends it."""

    cause: str
    line: str
    is_refused: bool


def check_server(connection: Connection, allow_volatile: bool) -> dict[str, str]:
    """Refuse a server that is unreachable, too old or, unless that is allowed, can lose tasks.

    Returns the fields of a warning to log, if there is one. Raises RedisNotReady while the server
    cannot serve yet; ask again then, since one that is loading reports no append-only file.
    """
    connection.call(command("PING"))
    try:
        lines = connection.call(command("INFO")).decode(errors="replace").splitlines()
    except RedisNotReady:
        raise
    except JitneyError as error:  # An old server then fails at the first script.
        return _unchecked(str(error))
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    _check_kind(connection, info)
    if info.get("loading") == "1":
        raise RedisNotReady(f"Redis at {connection.topology.shown} cannot serve now: LOADING")

    risks = list(_risks(info, has_failover=bool(connection.topology.kind)))
    if not allow_volatile and (refused := [risk for risk in risks if risk.is_refused]):
        raise RedisRefuses(
            f"Redis at {connection.topology.shown} can lose the tasks that it accepts: "
            f"{_causes(refused)}; {_advice(refused)}, or accept that with --allow-volatile-redis"
        )
    if risks:
        return {"event": "redis_volatile", "reason": _causes(risks), "advice": _advice(risks)}
    if untold := sorted({"aof_enabled", "maxmemory_policy"} - info.keys()):
        return _unchecked(f"INFO has no {' and no '.join(untold)}")
    return {}


def _check_kind(connection: Connection, info: Mapping[str, str]) -> None:
    version = info.get("redis_version", "7.0")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_REDIS:
        raise RedisRefuses(
            f"Redis at {connection.topology.shown} is version {version}, too old; "
            "jitney needs Redis 7.0 or later, or Valkey"
        )
    if info.get("cluster_enabled") == "1" and connection.topology.kind != "cluster":
        raise RedisRefuses(
            f"Redis at {connection.topology.shown} is part of a Cluster; write redis+cluster://"
        )


def _risks(info: Mapping[str, str], has_failover: bool) -> Iterator[_Risk]:
    has_copy = info.get("role") == "slave" or info.get("connected_slaves", "0") != "0"
    if info.get("aof_enabled") == "0" and not has_copy:
        # A failover leaves the new primary without a replica, and workers must start then too.
        cause = "it has neither an append-only file nor a replica"
        yield _Risk(cause, "appendonly yes", is_refused=not has_failover)
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        # With a maxmemory of 0 it evicts nothing. Hosted servers have a limit, and may not name it.
        cause = f"its maxmemory-policy is {policy}, which deletes keys at maxmemory"
        yield _Risk(cause, "maxmemory-policy noeviction", is_refused=info.get("maxmemory") != "0")


def _causes(risks: list[_Risk]) -> str:
    return ", and ".join(risk.cause for risk in risks)


def _advice(risks: list[_Risk]) -> str:
    """CONFIG SET comes first: a server that is restarted with `appendonly yes` starts empty."""
    commands = " ".join(risk.line for risk in risks)
    lines = " and ".join(f"`{risk.line}`" for risk in risks)
    return f"send it `CONFIG SET {commands}` and put {lines} in its redis.conf"


def _unchecked(reason: str) -> dict[str, str]:
    advice = f"see to it yourself that Redis has {_SAFE_LINES}"
    return {"event": "redis_unchecked", "reason": reason, "advice": advice}
