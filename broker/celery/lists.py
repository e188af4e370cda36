"""Where Celery producers leave a queue's messages: one list for each step of priority.

A message leaves Celery's broker only after it has been admitted, which may be on another server.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from ..keys import Keys
from ..redis.calls import Call, T, command, raw
from ..redis.scripts import script

WAIT_S = 0.1
_MAX_MESSAGES, _MAX_PAGE_BYTES = 100, 2**18


class ListNaming(msgspec.Struct, frozen=True):
    """The options of Celery's Redis transport that name its lists, with their defaults."""

    global_keyprefix: str = ""
    sep: str = "\x06\x16"
    priority_steps: tuple[int, ...] = (0, 3, 6, 9)
    """At most ten, since scripts mark a message with its list in one digit."""


DEFAULT_NAMING = ListNaming()


class Taken(NamedTuple):
    """A message, with the list that it came from."""

    step: int
    """The place of its list; by default, 0 holds the priorities 0 to 2."""
    message: bytes


class Cursor(NamedTuple):
    """A place in a list from which Celery's own workers take messages too."""

    skipped: int = 0
    """How many older messages there were."""
    last: bytes = b""
    """The newest of those. It finds the place again after the count has changed."""


class Lists:
    """The calls on one queue's lists, which go to Celery's broker."""

    def __init__(self, queue: str, naming: ListNaming = DEFAULT_NAMING) -> None:
        self._keys = Keys(queue)
        first = naming.global_keyprefix + queue
        self._names = [f"{first}{naming.sep}{at}" if at else first for at in naming.priority_steps]
        self.steps = range(len(self._names))
        """The lists' places, in the order in which they are served."""
        own = f"{naming.global_keyprefix}{self._keys.prefix}celery:"
        self._moving, self._lease = own + "moving", own + "mover"

    @property
    def keys(self) -> list[str]:
        """Celery's lists, and then the list of messages that are being moved."""
        return [*self._names, self._moving]

    def wait(self) -> Call[Any]:
        """Block, taking nothing, until the first list has a message. Redis can watch only one."""
        first = self._names[0]
        return command("BLMOVE", first, first, "RIGHT", "RIGHT", str(WAIT_S), blocks_s=WAIT_S)

    def length(self, step: int) -> Call[int]:
        return command("LLEN", self._names[step])

    def peek(self, step: int, skip: int, count: int) -> Call[list[Taken]]:
        """The messages of one list that come after its `skip` oldest. They stay where they are."""
        args = {"step": step, "list": self._names[step], "skip": skip, "count": count}
        return self._script("celery/peek", args, (), lambda page: [Taken(step, m) for m in page])

    def scan(self, step: int, cursor: Cursor) -> Call[tuple[int, list[bytes]]]:
        """How many messages lie before the cursor by now, and a page of those after it."""
        args = {"list": self._names[step], "skipped": cursor.skipped, "count": _MAX_MESSAGES}
        return self._script("celery/scan", args, [cursor.last], tuple)

    def take(
        self, mover: str, lease_s: float, limit: int, step: int | None = None
    ) -> Call[list[Taken] | None]:
        """From all lists, or from that of one step. None while another worker is moving."""
        absent = self._keys.absent
        lists = [key if step in (None, at) else absent for at, key in enumerate(self._names)]
        args = {"mover": mover, "lease_ms": round(lease_s * 1000), "lists": lists}
        return self._script("celery/take", args | {"count": min(limit, _MAX_MESSAGES)}, (), _taken)

    def pick(
        self, mover: str, lease_s: float, step: int, skipped: int, messages: Sequence[bytes]
    ) -> Call[list[Taken] | None]:
        """Take those of a scan's messages that are still there. None if the turn is another's."""
        args = {"mover": mover, "lease_ms": round(lease_s * 1000), "skipped": skipped}
        args |= {"step": step, "list": self._names[step]}
        return self._script("celery/pick", args, messages, _taken)

    def release(self, mover: str, returning: Sequence[int], to_back: bool = False) -> Call[None]:
        args = {"mover": mover, "returning": returning, "to_back": to_back, "lists": self._names}
        return self._script("celery/release", args, (), raw)

    def _script(
        self, name: str, args: dict[str, Any], blobs: Sequence[bytes], parse: Callable[[Any], T]
    ) -> Call[T]:
        common = {"moving": self._moving, "lease": self._lease, "max_bytes": _MAX_PAGE_BYTES}
        return script(name, self._keys, args | common, blobs, parse)


def has_room(page: Sequence[Taken], limit: int) -> bool:
    """Whether a `take` of `limit` messages would have brought more, had there been any."""
    weight = sum([len(one.message) for one in page])
    return len(page) < min(limit, _MAX_MESSAGES) and weight < _MAX_PAGE_BYTES


def _taken(items: list[bytes] | None) -> list[Taken] | None:
    return None if items is None else [Taken(int(item[:1]), item[1:]) for item in items]
