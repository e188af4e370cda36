"""A result's fields, as workers write them and as everyone else reads them.

They are a flat JSON list of names and values that starts with the status. A result's id and output
are not among them, so the results of a range share one list.
"""

import msgspec

from ..base.errors import QueueFull, TaskRejected
from ..base.records import Ending, Run
from ..base.values import codec
from ..base.versions import OWN_FIELD, version_word

FINAL = {"ok", "error", "rejected", "expired", "cancelled"}

Result = tuple[dict[str, str], bytes]
"""A result's fields, which its neighbours may share, and its output."""


def encode_fields(ending: Ending) -> bytes:
    task, outcome, run = ending.task, ending.outcome, ending.run
    if isinstance(outcome, bytes):
        fields = ["status", "ok", "codec", codec.label(task.codec)]
    else:
        fields = ["status", outcome.status, "code", outcome.code, "error", outcome.error]
        if outcome.error_type:
            fields += "error_type", outcome.error_type, "traceback", outcome.traceback
        if outcome.exception:
            fields += "exception", outcome.exception
    if run and fields[1] in ("ok", "error"):
        queued_s = max(0.0, run.started_at - task.admitted_at)
        fields += "attempts", str(task.attempts + 1), "instance", run.instance
        fields += "queued_ms", str(round(queued_s * 1000)), "run_ms", str(round(run.run_s * 1000))
        fields += "batch_size", str(run.batch_size)
        if run.model_version:
            fields += "model_version", run.model_version
        if run.is_exclusive and fields[1] == "ok":
            fields += OWN_FIELD, version_word(run.model_version, len(task.options.then))
    if ending.usage:
        fields += "usage", msgspec.json.encode(ending.usage).decode()
    return msgspec.json.encode(fields)


def encode_hit_fields(ending: Ending, run: Run) -> bytes:
    """The result fields for a cache hit on this output. lib/results/cache.lua adds the rest."""
    fields = ["status", "ok", "codec", codec.label(ending.task.codec), "cached", "true"]
    fields += "attempts", "0", "run_ms", "0", "batch_size", "0"
    if run.model_version:
        fields += "model_version", run.model_version
    if run.is_exclusive:
        fields += OWN_FIELD, version_word(run.model_version)
    if ending.usage:
        fields += "usage", msgspec.json.encode(ending.usage).decode()
    return msgspec.json.encode(fields)


def read_fields(encoded: bytes) -> dict[str, str]:
    flat = msgspec.json.decode(encoded.decode(errors="replace"))
    return dict(zip(flat[::2], flat[1::2], strict=True))


def rejection(code: str, message: str) -> TaskRejected:
    return (QueueFull if code == "queue_full" else TaskRejected)(message, code)
