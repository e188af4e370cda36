"""The names of the Redis keys that Python uses. docs/architecture.md describes all keys."""

import re

from ..base.names import check_name

LAYOUT = 2
"""The version of the key layout. A change to stored data needs a new version and a migration."""

QUEUE_PATTERN = "jitney:{*}:?????"
"""Matches each queue's inbox and state, and few other keys."""
_QUEUE_KEY = re.compile(rb"jitney:\{([^{}]+)\}:(?:tasks|state)")


class Keys:
    """The names of one queue's keys. They share a prefix, and so a Cluster slot."""

    def __init__(self, queue: str) -> None:
        self.queue = check_name(queue, "a queue name")
        self.prefix = f"jitney:{{{queue}}}:"
        self.inbox = self.prefix + "tasks"
        self.signals = self.prefix + "signals"
        self.state = self.prefix + "state"
        self.tenants = self.prefix + "tenants"
        self.tenant_settings = self.prefix + "tenant_settings"
        self.outboxes = self.prefix + "outboxes"
        self.jobs = self.prefix + "jobs"
        self.job_bytes = self.prefix + "jobs:bytes"
        self.absent = self.prefix + "absent"

    def results(self, reply_to: str) -> str:
        return f"{self.prefix}results:{reply_to}"

    def job(self, job_id: str) -> str:
        return f"{self.prefix}job:{job_id}"

    def usage(self, day: int) -> str:
        return f"{self.prefix}usage:{day}"

    def dead_letter(self, serial: int) -> str:
        return f"{self.prefix}dead_letter:{serial}"

    def worker(self, worker: bytes) -> bytes:
        return f"{self.prefix}worker:".encode() + worker

    def outboxes_for(self, destination: bytes) -> bytes:
        return f"{self.outboxes}:".encode() + destination


def queue_of(key: bytes) -> str | None:
    """The queue that an inbox or state key belongs to, if a worker could serve it."""
    match = _QUEUE_KEY.fullmatch(key)
    try:
        return check_name(match[1].decode()) if match else None
    except ValueError:
        return None
