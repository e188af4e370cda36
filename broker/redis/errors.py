"""Turns redis-py's errors into jitney's own, which say what to do."""

import re

import redis
from redis import exceptions

from ...base.errors import BrokerUnavailable, QueueFull
from ..keys import LAYOUT, queue_of
from . import scripts
from .calls import Command
from .topology import Topology

FAULTS = (redis.RedisError, OSError)
_DENIED = (exceptions.AuthenticationError, exceptions.NoPermissionError)
_NOT_READY = ("LOADING", "BUSY", "MASTERDOWN", "TRYAGAIN", "CLUSTERDOWN")


class RedisNotReady(BrokerUnavailable):
    """Redis answers that it cannot serve yet, so waiting helps, even before a first success."""


class RedisRefuses(BrokerUnavailable):
    """Redis answers, but trying again would not help."""


class NewerLayout(RedisRefuses):
    """A newer jitney has written to this queue."""


class OlderLayout(RedisRefuses):
    """An older jitney has written to this queue, which has yet to be migrated."""


class ScriptFailed(RedisRefuses):
    """One of jitney's scripts has met a key that something else has changed, or has a bug."""


def explain(error: Exception, topology: Topology, queue: str, command: Command = ()) -> Exception:
    """`command` is the one that failed. Unlike Redis, Valkey does not say which script that was."""
    # Redis quotes the arguments of a command that it does not know, even those of AUTH.
    where, text = f"Redis at {topology.shown}", str(error).partition(", with args beginning")[0]
    if name := scripts.name_of(command):  # A connection may serve several queues.
        queue = queue_of(str(command[3]).encode()) or queue
    if (code := getattr(error, "status_code", None)) in _NOT_READY:
        return RedisNotReady(f"{where} cannot serve now: {code} {text.removeprefix(f'{code} ')}")
    if isinstance(error, exceptions.OutOfMemoryError):
        return QueueFull(f"{where} is at its maxmemory, and takes no new task", "redis_full")
    if layout := re.match(r"(?:ERR )?LAYOUT (\d+)", text):
        if int(layout[1]) < LAYOUT:
            return OlderLayout(
                f"the queue {queue!r} has key layout {layout[1]}, and this jitney needs {LAYOUT}; "
                f"start a worker of this version, or run `jitney migrate {queue}`"
            )
        return NewerLayout(
            f"the queue {queue!r} has key layout {layout[1]}, and this jitney reads "
            f"up to {LAYOUT}; upgrade jitney"
        )
    if isinstance(error, _DENIED) or re.search(r"\bACL\b|can't (run|access)", text):
        return RedisRefuses(f"{where} denies access: {text}")
    if isinstance(error, exceptions.AskError) and topology.kind != "cluster":
        return RedisRefuses(f"{where} is part of a Cluster; write redis+cluster://")
    if "Error compiling script" in text:
        return RedisRefuses(f"{where} is too old; jitney needs Redis 7.0 or later, or Valkey")
    if isinstance(error, redis.ResponseError):
        if name and "user_script" in text and error.status_code in (None, "ERR", "WRONGTYPE"):
            return ScriptFailed(
                f"the script {name} failed on the queue {queue!r}, in {where}: {text[:300]}; "
                "see whether another program writes to that queue's keys"
            )
        return BrokerUnavailable(f"{where} cannot serve now: {error.status_code or ''} {text}")
    return BrokerUnavailable(f"cannot reach {where}: {text or 'timed out'}")
