"""A job's input and output as values. Every engine refuses the same ones, in the same words."""

from typing import Any

from . import codec
from .engine import Job
from .records import Failure


def read_input(job: Job) -> Any:
    """The decoded input, or the Failure that rejects the job."""
    try:
        return codec.decode_input(job.input, job.codec)
    except codec.CodecError as error:
        message = f"the input cannot be read as {job.codec}: {error}"
        return Failure("rejected", "invalid_task", message)


def encode_output(job: Job, output: object, max_output_bytes: int) -> bytes:
    encoded = codec.encode(output, job.codec)
    if len(encoded) > max_output_bytes:
        raise ValueError(
            f"the output is {len(encoded)} bytes; max_output_bytes is {max_output_bytes}"
        )
    return encoded
