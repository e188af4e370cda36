"""How many tasks of a queue have ended, over all workers. Its growth is the queue's rate."""

from .keys import Keys
from .link import Link
from .scripts import command


def ended_so_far(link: Link, queue: str) -> int:
    return int(link.call(command("HGET", Keys(queue).declared[0], "ended")) or 0)
