"""What the commands that write a record for each row share: options, exit status and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..base.errors import JitneyError

OutputPath = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A .jsonl, .json, .csv, .tsv, .parquet or .npy file."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on where --output ends.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace --output.")]

ROWS_FAILED = 3
"""The exit status of a run that has written every record, some of them errors."""


@contextmanager
def explaining_write_errors(output: Path | None) -> Iterator[None]:
    """Turn an OSError into an error of one line that names the output."""
    try:
        yield
    except BrokenPipeError:
        raise  # As after `| head`. Typer ends quietly.
    except OSError as error:
        raise JitneyError(f"cannot write {output or 'the output'}: {error.strerror}") from None
