"""jitney try: a handler's outputs for some inputs, made in this process."""

import bdb
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import create_model

from ..base.errors import StartError, TaskRejected
from ..base.logs import configure_logs
from ..base.records import Failure
from ..base.values import codec
from ..base.values.json_lines import json_line
from ..client.core.encoding import encode_input
from ..config import ConfigError, QueueSettings, load_worker
from ..files.readers.columns import Columns
from ..files.readers.json_values import repeated_key
from ..worker.runtime.in_process import run_in_process
from .flags import given, with_flags
from .terminal import warn

app = typer.Typer()

Handler = Annotated[
    str, typer.Argument(help="module:attribute, a built-in, or a queue in jitney.toml.")
]
Inputs = Annotated[
    list[str], typer.Argument(metavar="JSON", help="The inputs; @FILE is that file's bytes.")
]

_APPLIED = (
    *("instances", "model", "options", "max_batch_size", "concurrency", "preprocess"),
    *("postprocess", "max_attempts", "max_input_bytes", "max_output_bytes", "dtype"),
    *("max_num_tokens", "capacity_policy", "enable_block_reuse", "enable_prefix_aware_scheduling"),
    *("tokens_per_block", "max_cache_tokens"),
)
"""The settings that have an effect with no worker and no Redis. Only these are flags here."""
_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in QueueSettings.model_fields.items()
    if name in _APPLIED
}


@app.command("try", context_settings={"ignore_unknown_options": True})  # As in -5.
@with_flags(create_model("AppliedSettings", **_FIELDS))
def try_(handler: Handler, inputs: Inputs, **flags: Any) -> None:
    """Run a handler in this process, with no Redis, and print one output a line."""
    config = load_worker([handler], given(flags))
    (queue,) = config.queues.values()
    if flags["instances"] and len(queue.instances) > 1:
        raise ConfigError("jitney try runs one instance, so --instances takes one device")
    payloads = list(map(_payload, inputs))
    configure_logs(config.settings.log_level, config.settings.log_format)
    try:
        outcomes = run_in_process(queue, payloads, warn=warn)
    except bdb.BdbQuit:
        raise typer.Exit(1) from None
    except StartError as error:
        _show_own_frames(error.__cause__)
        raise
    outcomes = list(map(_as_json, outcomes))
    for number, outcome in enumerate(outcomes, 1):
        if isinstance(outcome, Failure):
            _say(f"input {number} failed with {outcome.code}: {outcome.error}")
            if outcome.traceback and not outcome.code.startswith("invalid_"):
                _say(outcome.traceback.rstrip())
        else:
            typer.echo(outcome, nl=False)
    raise typer.Exit(any(isinstance(outcome, Failure) for outcome in outcomes))


def _payload(text: str) -> bytes:
    try:
        if text.startswith("@"):
            return codec.encode(Path(text[1:]).read_bytes())
        value = codec.decode(text.encode(), "json")
    except OSError as error:
        raise TaskRejected(f"the input {text} cannot be read: {error.strerror}") from None
    except ValueError as error:
        hint = """text needs its own quotes, as in '"hello"'"""
        hint = "nor is it a flag of jitney try" if text.startswith("--") else hint
        raise TaskRejected(f"the input {text[:40]!r} is not JSON ({error}); {hint}") from None
    if fault := repeated_key(text, value, Columns()):
        raise TaskRejected(f"the input {text[:40]!r} cannot be sent: {fault}")
    return encode_input(value)


def _as_json(outcome: bytes | Failure) -> bytes | Failure:
    if isinstance(outcome, Failure):
        return outcome
    try:
        return json_line(codec.decode(outcome))
    except codec.CodecError as error:
        return Failure("error", "invalid_output", f"the output cannot be shown as JSON: {error}")


def _show_own_frames(error: BaseException | None) -> None:
    """Where a load failed, if that was inside the user's module or constructor."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)[1:]
    calls = [frame for frame in frames if frame.name in ("<module>", "__init__")]
    if calls:
        _say("".join(traceback.format_list(frames[frames.index(calls[0]) :])).rstrip())


def _say(text: str) -> None:
    print(text, file=sys.stderr)
