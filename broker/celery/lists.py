"""Where Celery producers leave a queue's messages: one list for each step of priority.

A message leaves Celery's broker only after it has been admitted, which may be on another server.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ..keys import Keys
from ..redis.calls import Argument, Call, command
from ..redis.scripts import script

WAIT_S = 0.1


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
        self._moving, self._mover = own + "moving", own + "mover"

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
        args = self._moving, step, self._names[step], skip, count
        return script(
            "celery/peek", self._keys, args, lambda found: [Taken(step, one) for one in found]
        )

    def scan(self, step: int, cursor: Cursor) -> Call[tuple[int, list[bytes]]]:
        """How many messages lie before the cursor by now, and a page of those after it."""
        return script("celery/scan", self._keys, (self._names[step], *cursor), tuple)

    def take(
        self, mover: str, lease_s: float, most: int, step: int | None = None
    ) -> Call[list[Taken] | None]:
        """From all lists, or from that of one step. None while another worker is moving."""
        absent = self._keys.absent
        lists = [key if step in (None, at) else absent for at, key in enumerate(self._names)]
        args: list[Argument] = [*self._lease(mover, lease_s), most, *lists]
        return script("celery/take", self._keys, args, _taken)

    def pick(
        self, mover: str, lease_s: float, step: int, skipped: int, messages: Sequence[bytes]
    ) -> Call[list[Taken] | None]:
        """Take those of a scan's messages that are still there. None if the turn is another's."""
        args = *self._lease(mover, lease_s), step, self._names[step], skipped, *messages
        return script("celery/pick", self._keys, args, _taken)

    def release(self, mover: str, returning: Sequence[int], to_back: bool = False) -> Call[None]:
        places = msgspec.json.encode(returning)
        args: list[Argument] = [self._moving, self._mover, mover, places, int(to_back)]
        return script("celery/release", self._keys, [*args, *self._names])

    def _lease(self, mover: str, lease_s: float) -> tuple[Argument, ...]:
        return self._moving, self._mover, mover, round(lease_s * 1000)


def _taken(items: list[bytes] | None) -> list[Taken] | None:
    return None if items is None else [Taken(int(item[:1]), item[1:]) for item in items]
