"""The options that say how to read a file of inputs, for each command that takes one."""

import sys
from typing import Annotated

import typer

from ..config import ConfigError
from ..files.inputs import Format, Quoting

File = Annotated[
    str, typer.Argument(metavar="FILE", help="A file or a folder; - is standard input.")
]
FileFormat = Annotated[Format | None, typer.Option("--format", help="Default: by the file's name.")]
Column = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="COLUMN", help="The column or JSON key. Several: an object."),
]
Keep = Annotated[
    list[str] | None,
    typer.Option("--keep", metavar="COLUMN", help="Copy this cell to the output. Repeatable."),
]
HeaderLine = Annotated[
    int | None,
    typer.Option("--header-line", min=1, help="The CSV header's line, if that is in doubt."),
]
QuotingOption = Annotated[
    Quoting | None,
    typer.Option("--quoting", help="Whether quotes enclose a table's cells, if that is in doubt."),
]
Encoding = Annotated[str | None, typer.Option("--encoding", help="Default: UTF-8, 16 or 32.")]


def refuse_terminal(file: str) -> None:
    """Raise ConfigError if the inputs would have to be typed in."""
    if file == "-" and sys.stdin.isatty():
        raise ConfigError("name a FILE, or pipe the inputs in")
