"""How a worker names the tasks that it holds, in its calls to Redis.

A task is named by its entry's ticket. Neighbouring rows of a pack are named together, as
"ticket:offset:count", so that Redis does its work once for them all.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

from ...base.records import Ending, HeldTask
from ..redis.calls import MAX_BYTES


def address(first: HeldTask, count: int = 1) -> bytes:
    if first.packed:
        return b"%d:%d:%d" % (first.entry, first.ticket - first.entry, count)
    return b"%d" % first.entry


def task_runs(tasks: Iterable[HeldTask]) -> list[list[HeldTask]]:
    """Group the tasks that have one address. A task that is not in a pack is alone in its run."""
    runs: list[list[HeldTask]] = []
    entry = following = None
    for task in tasks:
        if task.packed and task.entry == entry and task.ticket == following:
            runs[-1].append(task)
        else:
            runs.append([task])
        entry, following = task.entry, task.ticket + 1
    return runs


def ending_runs(endings: Iterable[Ending]) -> list[list[Ending]]:
    """Group neighbouring rows whose results differ only in their outputs, up to a call's bytes."""
    runs: list[list[Ending]] = []
    entry = following = run = None
    size = 0
    for ending in endings:
        task, outcome = ending.task, ending.outcome
        # A result with fields of its own counts as a full call, and so stays alone.
        own = len(outcome) if type(outcome) is bytes and not ending.usage else MAX_BYTES + 1
        size += own
        if (
            task.ticket == following
            and task.entry == entry
            and ending.run is run
            and size <= MAX_BYTES
        ):
            runs[-1].append(ending)
        else:
            runs.append([ending])
            entry, run, size = task.entry, ending.run, own
        following = task.ticket + 1
    return runs


def ranges_over(entries: Sequence[int]) -> str:
    """Ranges that cover the entries, within which Redis checks who holds what."""
    tickets = sorted(entries)
    ranges = [tickets[0], tickets[-1]]
    if tickets[-1] - tickets[0] >= len(tickets):
        gaps = [pair for pair in pairwise(tickets) if pair[1] - pair[0] > 1]
        ranges[1:1] = chain(*gaps) if 4 * len(gaps) <= len(tickets) else ()
    return " ".join(map(str, ranges))
