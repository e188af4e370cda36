"""How a migration reads a queue's keys, and changes them in atomic steps.

A step writes some data in the new layout and deletes it in the old, so whatever is left in the old
layout is just what remains to be done. Steps are numbered, and Redis takes each number once. So
of two migrations at once, only one acts on what they have both read.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..entries import NewEntry
from ..keys import Keys
from ..redis.calls import MAX_BYTES, Argument, Call, T, command, scan_all, uncopied
from ..redis.connection import Connections
from ..redis.scripts import script

_MAX_COST, _CHANGE_COST, _ENTRY_COST = 400, 2, 12
"""In units of what Redis spends on one task of an entry. A step takes it about 2 ms."""


class Overtaken(Exception):
    """Another migration has made a step, or ours was made twice since its reply was lost."""


class Steps:
    """One queue under migration. Changes are gathered until `commit` makes a step of them."""

    def __init__(self, connections: Connections, queue: str, made: int, retry_s: float) -> None:
        self.queue = queue
        self.reached: set[str] = set()
        """The queues that the tasks so far will send results to."""
        self._keys = Keys(queue)
        self._connections, self._made, self._retry_s = connections, made, retry_s
        self._changes: list[dict[str, Any]] = []
        self._blobs: list[Argument] = []
        self._cost = self._bytes = 0

    def key(self, name: bytes, queue: str = "") -> bytes:
        """A key of this queue, or of another."""
        return (Keys(queue) if queue else self._keys).prefix.encode() + name

    def call(self, call: Call[T], queue: str = "") -> T:
        return self._connections[queue or self.queue].call(call, self._retry_s)

    def read(self, *words: Argument) -> Any:
        return self.call(command(*words))

    def now_ms(self) -> int:
        """The time on Redis's clock, to the second."""
        return 1000 * int(self.read("TIME")[0])

    def read_each(self, word: str, keys: Sequence[bytes], *more: Argument) -> list[Any]:
        """One command for each key, in one round trip."""
        calls = [command(word, key, *more) for key in keys]
        return self._connections[self.queue].pipeline(calls, self._retry_s) if calls else []

    def stream(self, name: bytes) -> Iterator[list[tuple[bytes, list[bytes]]]]:
        """Pages from the head of a stream until it is empty. The caller deletes their entries."""
        read: Call[Any] = script("migrations/read", self._keys, blobs=[self.key(name)])
        while page := self.call(read):
            yield page
            self.commit()

    def fields(self, word: str, name: bytes) -> Iterator[dict[bytes, bytes]]:
        """The pages of an HSCAN or a ZSCAN."""
        for flat in self._scan(lambda at: self.read(word, self.key(name), at, "COUNT", 100)):
            yield dict(zip(flat[::2], flat[1::2], strict=True))

    def names(self, start: bytes = b"") -> Iterator[set[bytes]]:
        """Pages of the names of the queue's keys, or of those that start so."""
        prefix = self.key(b"")
        options = "MATCH", re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix + start) + b"*", "COUNT", 2000
        for keys in self._scan(lambda at: self.read("SCAN", at, *options)):
            yield {key.removeprefix(prefix) for key in keys}

    def write(self, *words: Argument) -> None:
        self.add({"kind": "command", "words": len(words)}, words, _CHANGE_COST + len(words) // 4)

    def rename(self, old: bytes, new: bytes) -> None:
        """Rename a key, if it exists."""
        self.add({"kind": "rename"}, (self.key(old), self.key(new)), _CHANGE_COST)

    def add_entry(
        self, entry: NewEntry, ranges: Sequence[dict[str, Any]], results: Sequence[bytes] = ()
    ) -> None:
        """Store an entry with these ranges, as lua/lib/entries.lua describes them.

        Each that has ended takes its fields from `results`, and has the entry's inputs as outputs.
        """
        self.reached.update(entry.options.then, filter(None, [entry.options.notify]))
        change = {"kind": "entry", "entry": entry.header(), "ranges": ranges}
        cost = _ENTRY_COST + entry.inputs.length + 2 * _CHANGE_COST * len(ranges)
        self.add(change, (*entry.blobs(), *results), cost)

    def add_message(self, destination: str, entry: NewEntry, fields: bytes) -> None:
        """Put a result in an outbox. The entry's inputs are its outputs."""
        self.reached.update(entry.options.then, destination.split()[1:])
        change = {"kind": "message", "destination": destination, "entry": entry.header()}
        self.add(change, (*entry.blobs(), fields), _ENTRY_COST)

    def add(self, change: dict[str, Any], blobs: Sequence[Argument], cost: int) -> None:
        """Add a change of one of the kinds that step.lua has."""
        self._changes.append(change)
        self._blobs += [uncopied(blob) if type(blob) is bytes else blob for blob in blobs]
        self._bytes += sum([len(blob) for blob in blobs if not isinstance(blob, int)])
        self._cost += cost

    def may_commit(self) -> None:
        """Say that the changes so far are complete, and so may end a step that is full."""
        if self._cost >= _MAX_COST or self._bytes >= MAX_BYTES:
            self.commit()

    def commit(self) -> None:
        if self._changes:
            args = {"steps": self._made, "changes": self._changes}
            self._made += 1  # Redis counts a step that fails too.
            if not self.call(script("migrations/step", self._keys, args, self._blobs)):
                raise Overtaken
            self._changes, self._blobs, self._cost, self._bytes = [], [], 0, 0

    def is_overtaken(self) -> bool:
        """Whether another migration has made a step since our last, or has finished."""
        stored = self.read("HGET", self.key(b"state"), "migration_steps")
        return stored is None or int(stored) > self._made

    def _scan(self, scan_from: Callable[[bytes], Any]) -> Iterator[list[bytes]]:
        """A failover can make a scan miss some, so it is repeated until it leads to no step."""
        made = None
        while made != self._made:
            made = self._made
            for page in filter(None, scan_all(scan_from)):
                yield page
                self.commit()
