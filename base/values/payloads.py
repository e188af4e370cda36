"""A task's input and output as values. Every engine refuses the same ones, in the same words."""

from typing import Any

from ..engine import EngineTask
from ..records import Failure
from . import codec


def read_input(task: EngineTask) -> Any:
    """The decoded input, or the Failure that rejects the task."""
    try:
        return codec.decode_input(task.input, task.codec)
    except codec.CodecError as error:
        message = f"the input cannot be read as {task.codec}: {error}"
        return Failure("rejected", "invalid_task", message)


def encode_output(task: EngineTask, output: object, max_output_bytes: int) -> bytes:
    encoded = codec.encode(output, task.codec)
    if (size := len(encoded)) > max_output_bytes:
        raise ValueError(f"the output is {size} bytes; max_output_bytes is {max_output_bytes}")
    return encoded
