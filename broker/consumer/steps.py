"""What a worker reports of the tasks that it holds. lua/worker/report.lua carries out each step.

Neighbours of an entry share a step, so that Redis does its work once for them all.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...base.records import Charge, Ending, Failure, HeldTask
from ..entries import MAX_ENTRY_BYTES
from ..payloads import Payloads
from ..redis.calls import Argument, uncopied
from ..results import encode_fields, encode_hit_fields

_CACHING_BYTES = 4096
"""Putting a result in the cache takes Redis as long as copying so many bytes."""
_FAILURE_BYTES = 2**15
"""The same for keeping a failed task, for which Redis reads the inputs of its whole entry."""


class Step(NamedTuple):
    """One thing that has happened to one range."""

    args: dict[str, Any]
    blobs: Sequence[Argument] = ()
    weight: int = 0
    """The bytes that Redis copies for it."""
    endings: Sequence[Ending] = ()
    """The endings that this step publishes, if the worker still holds their tasks."""


class PlacedChunk(NamedTuple):
    """A chunk and its position in its stream. A `seq` of -1 means that the stream restarts."""

    task: HeldTask
    epoch: int
    seq: int
    data: bytes = b""
    state: bytes = b""


def start(tasks: Iterable[HeldTask]) -> list[Step]:
    return [Step(_args("start", run[0], len(run))) for run in _task_runs(tasks)]


def hand_back(tasks: Iterable[HeldTask], suspect: bool = False) -> list[Step]:
    return [
        Step(_args("hand_back", run[0], len(run), suspect=suspect)) for run in _task_runs(tasks)
    ]


def finish(endings: Iterable[Ending]) -> Iterator[Step]:
    for run in _ending_runs(endings):
        first = run[0]
        if isinstance(first.outcome, bytes):
            status, outputs = "ok", Payloads.of([ending.outcome for ending in run])  # type: ignore[misc]
        else:
            status, outputs = first.outcome.status, Payloads(b"", b"")
        fields = encode_fields(first)
        args = _args("finish", first.task, len(run), status=status, blobs=3)
        blobs, weight = [fields, *outputs.blobs], len(fields) + len(outputs.data)
        if first.run and first.run.model_identity:
            weight += _CACHING_BYTES * len(run)
            if status == "ok" and not first.is_sampled:
                args |= {"model": first.run.model_identity, "blobs": 4}
                blobs.append(encode_hit_fields(first, first.run))
        if isinstance(first.outcome, Failure) and status == "error":
            args["is_kept"] = first.outcome.code != "invalid_input"
            weight += sum(_FAILURE_BYTES + len(fields) + len(one.task.input) for one in run)
        if first.usage:
            blobs.append(first.task.tenant)
            args |= {"pulled_ms": first.task.pulled_ms, "blobs": len(blobs)}
        yield Step(args, blobs, weight, run)


def spent(ending: Ending) -> Step:
    """Report the tokens of a task that is no longer ours. They count if it was cancelled."""
    args = _args("spent", ending.task, 1, pulled_ms=ending.task.pulled_ms, blobs=2)
    return Step(args, [encode_fields(ending), ending.task.tenant])


def retry(ending: Ending, delay_s: float | None, attempts: int, is_last: bool) -> Step:
    """Have a task tried again. A `delay_s` of None means that its instance has crashed."""
    delay_ms = None if delay_s is None else math.ceil(delay_s * 1000)
    more = {"attempts": attempts, "is_last": is_last, "delay_ms": delay_ms, "blobs": 1}
    args = _args("retry", ending.task, 1, **more)
    weight = len(ending.task.input) + _FAILURE_BYTES * is_last
    return Step(args, [encode_fields(ending)], weight, [ending])


def chunk(placed: PlacedChunk) -> Step:
    task, epoch, seq, data, state = placed
    args = _args("chunk", task, 1, epoch=epoch, seq=seq if seq >= 0 else None, blobs=2)
    return Step(args, (uncopied(data), state), len(data))


def charge(one: Charge) -> Step:
    args = {"kind": "charge", "level": one.priority, "count": 1, "blobs": 1}
    args |= {"seconds": one.seconds, "estimate": one.estimate, "size": one.size}
    return Step(args | {"tasks": one.tasks, "failures": one.failures}, [one.tenant])


def _args(kind: str, first: HeldTask, count: int, **more: object) -> dict[str, Any]:
    return {"kind": kind, "entry": first.entry, "first": first.offset, "count": count, **more}


def _task_runs(tasks: Iterable[HeldTask]) -> list[list[HeldTask]]:
    runs: list[list[HeldTask]] = []
    latest: dict[str, list[HeldTask]] = {}
    for task in tasks:
        run = latest.get(task.entry)
        if run and run[-1].offset + 1 == task.offset:
            run.append(task)
        else:
            latest[task.entry] = run = [task]
            runs.append(run)
    return runs


def _ending_runs(endings: Iterable[Ending]) -> list[list[Ending]]:
    """Group neighbours whose results differ only in their outputs, up to an entry's bytes."""
    runs: list[list[Ending]] = []
    latest: dict[str, tuple[list[Ending], int]] = {}
    entry, run, size = "", list[Ending](), 0
    for ending in endings:
        task, outcome = ending.task, ending.outcome
        if task.entry is not entry:
            latest[entry] = run, size
            entry = task.entry
            run, size = latest.get(entry) or ([], 0)
        own = len(outcome) if type(outcome) is bytes else 0
        size += own
        if run and size <= MAX_ENTRY_BYTES and _continues(run[-1], ending):
            run.append(ending)
        else:
            run, size = [ending], own
            runs.append(run)
    return runs


def _continues(last: Ending, ending: Ending) -> bool:
    """Whether `ending` may share a step with `last`.

    A step has one set of result fields. So this must compare everything that `encode_fields` reads
    and that can differ within an entry.
    """
    before, task = last.task, ending.task
    return (
        task.offset == before.offset + 1
        and (type(ending.outcome) is type(last.outcome) is bytes or ending.outcome == last.outcome)
        and ending.run is last.run
        and ending.usage == last.usage
        and ending.is_sampled == last.is_sampled
        and task.admitted_at == before.admitted_at
        and task.attempts == before.attempts
    )
