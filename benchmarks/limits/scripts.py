"""How long Redis's scripts block it, from its slow log."""

from typing import Any

import redis

from ..figures import Figure, Target

MAX_STALL_MS = 20
_LOG_LENGTH = 10**6


def without_rewrites(url: str) -> Any:
    """A client of a Redis that leaves its append-only file alone, since a rewrite takes a core."""
    server = redis.Redis.from_url(url)
    server.config_set("auto-aof-rewrite-percentage", 0)
    return server


def watch_scripts(server: Any, slower_than_us: int = 1000) -> None:
    server.config_set("slowlog-log-slower-than", slower_than_us)
    server.config_set("slowlog-max-len", _LOG_LENGTH)
    server.slowlog_reset()


def longest_script(server: Any, what: str, allowed_ms: float = MAX_STALL_MS) -> Figure:
    """The longest since `watch_scripts`."""
    runs = [(one["duration"], one["command"].split()) for one in server.slowlog_get(_LOG_LENGTH)]
    scripts = [(us, f"`{words[5].decode()}`") for us, words in runs if words[0] == b"EVALSHA"]
    (logged_us,) = server.config_get("slowlog-log-slower-than").values()
    us, name = max(scripts, default=(int(logged_us), "none was this slow"))
    return Figure(what, [us / 1000], "ms", target=Target(most=allowed_ms), note=name)
