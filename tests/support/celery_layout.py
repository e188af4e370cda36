"""What the tests know of how a queue stores Celery's tasks and results. See layout.py."""

import contextlib

import msgspec

from .layout import Inside

_DUE = "outboxes:celery "


class CeleryInside(Inside):
    def stored_for_celery(self):
        return {name for name in self.key_names() if "celery" in name}

    def knows_celery_lists(self):
        """Whether a worker has noted where messages wait that it has not admitted."""
        return self._redis.hexists(self._key("state"), "celery_backlog")

    def undelivered(self):
        """How many of Celery's tasks have been admitted, and have not reached the backend."""
        entries = (entry for _, entry in self._entries() if "celery" in entry.get("route", ()))
        ranges = [one for entry in entries for one in self._known_ranges(entry)]
        return sum(one["count"] for one in ranges if one["state"] != "ended") + self._total(
            "outbox"
        )

    def forget_last_messages(self):
        """As if thousands of other messages had come since."""
        self._redis.delete(self._key("celery:seen"))

    def claims(self):
        """The pages of results that workers have taken to deliver."""
        return [name for name in self._redis.zrange(self._key(_DUE), 0, -1) if b"/" in name]

    def abandon_claims(self):
        """As if the workers that have results in hand had died long ago."""
        self._redis.zadd(self._key(_DUE), dict.fromkeys(self.claims(), 0), xx=True)

    @contextlib.contextmanager
    def measure_admissions(self):
        """When the block ends, the list has the number of entries that each call brought."""
        sizes = []
        self._redis.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 100_000)
        yield sizes
        for entry in self._redis.execute_command("SLOWLOG", "GET", -1):
            words = entry[3]
            # The log shows the arguments' start: a map, its first key, and a list's size.
            if words[0] == b"EVALSHA" and words[5] == b"celery/admit":
                sizes.append(words[6][9] - msgspec.msgpack.encode([])[0])
