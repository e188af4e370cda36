"""The options that say how to read a file of inputs, for each command that takes one."""

import sys
from typing import Annotated, Any

import typer

from ...config import ConfigError
from ...files.inputs import Format, InputFile, Quoting
from ...files.prompts import Schema, Template

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]...", help="Files, folders, globs or URLs. Default: standard input."
    ),
]


def _option(kind: Any, flag: str, metavar: str | None, about: str, **limits: Any) -> Any:
    return Annotated[kind | None, typer.Option(flag, metavar=metavar, help=about, **limits)]


INPUT_FLAGS = {
    "format": _option(Format, "--format", None, "How to read the files. Default: by their names."),
    "column": _option(
        list[str],
        "--column",
        "COLUMN",
        "The column or key that is the input. Repeat it to send an object of several.",
    ),
    "keep": _option(
        list[str], "--keep", "COLUMN", "Copy this column to the output. It may be repeated."
    ),
    "template": _option(
        str,
        "--template",
        "TEXT|@FILE",
        "Make each input from this text, in which {COLUMN} stands for a cell.",
    ),
    "schema": _option(str, "--schema", "FILE", "Ask a language model for JSON of this schema."),
    "max_tokens": _option(int, "--max-tokens", "N", "The longest answer under --schema.", min=1),
    "include": _option(
        list[str], "--include", "GLOB", "Read only the files that match. It may be repeated."
    ),
    "sheet": _option(
        str, "--sheet", "NAME", "The sheet to read, if a workbook leaves that in doubt."
    ),
    "header_line": _option(
        int, "--header-line", "N", "The line of a table's header, if that is in doubt.", min=1
    ),
    "quoting": _option(
        Quoting, "--quoting", None, "Whether quotes enclose cells, if that is in doubt."
    ),
    "encoding": _option(
        str, "--encoding", "NAME", "The text's encoding. Default: UTF-8, 16 or 32."
    ),
}


def input_of(files: list[str] | None, flags: dict[str, Any], is_chain: bool) -> InputFile:
    """The input that a command's arguments describe. Its flags are taken out of `flags`."""
    options = {name: flags.pop(name) for name in INPUT_FLAGS}
    template, schema, max_tokens = map(options.pop, ("template", "schema", "max_tokens"))
    if files in (None, [], ["-"]) and sys.stdin.isatty():
        raise ConfigError("name a FILE, or pipe the inputs in")
    if max_tokens and schema is None:
        raise ConfigError("--max-tokens bounds the answers under --schema; give that too")
    if is_chain and schema is not None:
        raise ConfigError("--schema reads the answers of QUEUE itself, so it takes no --then")
    return InputFile(
        files or "-",
        template=None if template is None else Template(template),
        schema=None if schema is None else Schema.from_file(schema, max_tokens),
        **options,
    )
