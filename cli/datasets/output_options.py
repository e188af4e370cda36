"""What the commands that write a record for each row share: options, exit status and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ...base.errors import JitneyError
from ...files.places import without_secrets

OutputPath = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE|URL",
        help="A .jsonl, .json, .csv, .tsv, .parquet or .npy file. Default: standard output.",
    ),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Go on after the rows that --output already has.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace --output if it exists.")]

ROWS_FAILED = 3
"""The exit status of a run that has written every record, some of them errors."""


@contextmanager
def explaining_write_errors(output: str | None) -> Iterator[None]:
    """Turn an OSError into an error of one line that names the output."""
    try:
        yield
    except BrokenPipeError:
        raise  # As after `| head`. Typer ends quietly.
    except OSError as error:
        name = without_secrets(output or "the output")
        raise JitneyError(f"cannot write {name}: {error.strerror}") from None
