"""Which speed-ups a worker's log shows to be on, set against those that the hardware supports."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from .report import Finding

Capability = tuple[int, int] | None
"""A GPU's compute capability, or None for a CPU."""

_FAST_PATHS = {"embed": "packed", "generate": "paged"}
_ATTENTION = {"embed": "varlen_attention", "generate": "paged_attention"}


def events_in(log: str) -> list[dict[str, Any]]:
    """The JSON events of a log, which libraries may have written other lines to."""
    events = []
    for line in log.splitlines():
        with contextlib.suppress(ValueError):
            if isinstance(event := json.loads(line), dict) and "event" in event:
                events.append(event)
    return events


def unmet_need(speed_up: str, handler: str, capability: Capability, dtype: str) -> str:
    """What the speed-up needs that this device and precision lack, or "" if it must be on."""
    if capability is None:
        return "a CUDA device"
    if speed_up != "pinned_memory":  # Graphs need the handler's attention kernel.
        if capability < (8, 0):
            return "compute capability 8.0 or later"
        if dtype == "float32" and handler == "embed":
            return "half precision"
    return ""


def judge(
    events: list[dict[str, Any]], handler: str, capability: Capability, dtype: str
) -> Iterator[Finding]:
    """The path, the precision and each speed-up. One that could be on and is off fails."""
    chosen = next((one for one in events if one["event"] == f"{handler}_path_chosen"), None)
    if chosen is None:
        yield Finding("path", f"the worker's log has no {handler}_path_chosen", "FAILED")
        return
    path = f"{chosen['path']}, in {chosen['dtype']}"
    if (chosen["path"], chosen["dtype"]) == (_FAST_PATHS[handler], dtype):
        yield Finding("path", path, "ok")
    else:
        wanted = f"not {_FAST_PATHS[handler]}, in {dtype}"
        yield Finding("path", f"{path}, {wanted}: {chosen.get('reason', 'no reason')}", "FAILED")

    reasons = {e["speed_up"]: e["reason"] for e in events if e["event"] == "speed_up_skipped"}
    for name in ("pinned_memory", _ATTENTION[handler], "cuda_graphs"):
        need, reason = unmet_need(name, handler, capability, dtype), reasons.get(name)
        if value := chosen.get(name):
            state = "on" if value is True else f"on, {value} graphs"
            yield Finding(name, f"{state}: it passed its check at load", "ok")
        elif need:
            yield Finding(name, f"off: it needs {need}" + (f" ({reason})" if reason else ""))
        else:
            why = reason or "the log gives no reason"
            yield Finding(name, f"off, though this device supports it: {why}", "FAILED")
