"""Reads files, folders, globs or standard input as one sequence of rows."""

import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, cast

from . import places, versioned_tables
from .places import Place
from .prompts import Schema, Template
from .readers import folders
from .readers.columns import Columns
from .readers.formats import Format, binary_format, is_media, is_table
from .readers.reader import Reader
from .readers.tables.records import Quoting
from .readers.unpacking import suffix_of
from .rows import BadFile, BadRow, Row, new_row

__all__ = ["Extent", "Format", "InputFile", "Quoting"]

_HEAD_FILES = 10
_REMOTE_FILES_CHECKED = 16
_TEXT = "text"
"""What a template calls a line of text, or a file's whole text."""
_NOT_SHARDS = re.compile(
    r"(^|/)(_(?![^/]*=)|(readme|license)(\.md|\.txt)?$|dataset_(infos?|dict)\.json$"
    r"|cache-[0-9a-f]{16}\w*\.arrow$)",
    re.IGNORECASE,
)
"""What Spark and Hugging Face put beside a table's shards, such as _SUCCESS."""
_SPARKS_OWN = re.compile(r"(^|/)(_SUCCESS$|_temporary/)")
"""These are passed over even where a glob, perhaps the shell's, has named them."""


class Extent(NamedTuple):
    """How much input there is, for a progress bar: its lines or, if they are remote, its files."""

    total: int | None
    before: dict[str | None, int] = {}  # noqa: RUF012
    """How much comes before each file."""
    counts_lines: bool = True

    def done(self, row: Row) -> int:
        return self.before.get(row.file, 0) + row.line * self.counts_lines


@dataclass(frozen=True)
class InputFile:
    """A command's input, with the options for reading it. It is read lazily, so may be any size.

    An option that is None is worked out from each file's name and its first lines.
    """

    file: str | Sequence[str]
    """Paths, URLs or globs of files and folders, or - for standard input."""
    format: Format | None = None
    column: str | Sequence[str] | None = None
    """One name gives that cell as the input, and several give an object."""
    encoding: str | None = None
    header_line: int | None = None
    keep: Sequence[str] | None = None
    quoting: Quoting | None = None
    include: Sequence[str] | None = None
    sheet: str | None = None
    template: Template | None = None
    schema: Schema | None = None

    @property
    def locations(self) -> Sequence[str]:
        return [self.file] if isinstance(self.file, str) else self.file

    @contextmanager
    def rows(self) -> Iterator[Iterator[Row]]:
        """Open the input and give its rows. Entering raises BadFile if its start is unusable."""
        with self._plain_rows() as rows:
            yield map(self._as_prompt, rows) if self.template or self.schema else rows

    def extent(self) -> Extent:
        """A pipe can be read only once, and remote files are not fetched twice to count them."""
        if self._reads_whole_files:
            return Extent(sum(1 for _ in self._files()))
        files = self._tables
        if len(files) > 1 and not all(file.is_local for file in files):
            return Extent(len(files), {file.name: at for at, file in enumerate(files)}, False)
        if not all(file.is_local and os.path.isfile(file.path) for file in files):
            return Extent(None)
        total, before = 0, dict[str | None, int]()
        for file in files:
            before[file.name] = total
            with self._naming(file):
                total += self._reader.count_lines(file)
        return Extent(total, before)

    @cached_property
    def _named(self) -> list[tuple[Place, bool]]:
        return places.find(self.locations)

    @cached_property
    def _reader(self) -> Reader:
        inputs = [self.column] if isinstance(self.column, str) else self.column or []
        if "" in inputs:
            raise BadFile("--column is given an empty name")
        if self.template and inputs:
            raise BadFile("--template names the columns to read, so it takes no --column")
        if self.template and self.format is not Format.TEXT:
            inputs = self.template.columns
        required = [*(inputs if self.template else ()), *(self.keep or ())]
        columns = Columns(list(dict.fromkeys(inputs)), self.keep or [], required)
        return Reader(
            self.format, columns, self.encoding, self.header_line, self.quoting, self.sheet
        )

    @cached_property
    def _reads_whole_files(self) -> bool:
        """Whether each file is one input, as in a folder of photos, and not a table's shard."""
        if self.format is Format.BYTES:
            return True
        has_rows = self._reader.columns.inputs or self.header_line or self.quoting or self.sheet
        if has_rows or self.format not in (None, Format.TEXT):
            return False
        return all(is_folder or is_media(place.name) for place, is_folder in self._named)

    def _files(self, are_shards: bool = False) -> Iterator[Place]:
        """One folder's files are named by their paths in it, and all others as they were typed."""
        files: Iterator[Place] = chain.from_iterable(
            self._files_in(place, are_shards) if is_folder else [place]
            for place, is_folder in self._named
        )
        if not self.include:
            return files
        files = places.included(files, self.include)
        if not (first := next(files, None)):
            raise BadFile(f"no file of the input matches --include {' or '.join(self.include)}")
        return chain([first], files)

    def _files_in(self, folder: Place, are_shards: bool) -> Iterator[Place]:
        within = folder.name.rstrip("/") + "/" if len(self._named) > 1 else ""
        for file in folder.files(within):
            name = file.name.removeprefix(within)
            if not (are_shards and _NOT_SHARDS.search(name)):
                yield file

    @cached_property
    def _tables(self) -> list[Place]:
        files = list({one.key: one for one in self._files(True)}.values())
        files = [one for one in files if not _SPARKS_OWN.search(one.name)] or files
        # Hugging Face saves a state.json beside its Arrow files. Elsewhere that is a table's name.
        if any(suffix_of(one.name) == ".arrow" for one in files):
            files = [one for one in files if os.path.basename(one.name) != "state.json"]
        if len(files) > 1 or any(is_folder for _, is_folder in self._named):
            versioned_tables.refuse(files)
        table = next((one for one in files if is_table(one.name)), None)
        other = next((one for one in files if not is_table(one.name)), None)
        if table and other and not (self.include or self.format):
            raise BadFile(
                f"the input has both tables, such as {table.name}, and other files, such as "
                f"{other.name}; choose some, as with --include '*{os.path.splitext(table.name)[1]}'"
            )
        return files

    @contextmanager
    def _plain_rows(self) -> Iterator[Iterator[Row]]:
        if self.template and self.format is Format.TEXT:
            known = {_TEXT, folders.NAME} if self._reads_whole_files else {_TEXT}
            if other := {*self.template.columns} - known:
                raise BadFile(f"text has no column {min(other)!r}; it has {sorted(known)}")
        if self._reads_whole_files:
            yield self._whole_files()
        elif len(self._tables) == 1:
            with self._reader.rows(self._tables[0]) as rows:
                yield rows
        else:
            with closing(self._rows_of_shards()) as shards:
                first = [*islice(shards, 1)]  # A wrong option shows at once.
                self._check_later_shards()
                yield chain(first, shards)

    def _whole_files(self) -> Iterator[Row]:
        columns = self._reader.columns
        if columns.inputs or self.header_line or self.quoting or self.sheet:
            raise BadFile("--format bytes sends each file whole, so it takes no option for a table")
        if other := {*columns.kept} - {folders.NAME}:
            raise BadFile(f"a whole file has no {min(other)!r} to keep; it keeps {folders.NAME!r}")
        as_text = self.format is Format.TEXT or bool(self.encoding and not self.format)
        files = self._files()
        for file in (head := [*islice(files, _HEAD_FILES)]):
            if not self.format and binary_format(b"", suffix_of(file.name)):
                raise BadFile(
                    f"{file.name} is a table; name the column to read with --column, or give "
                    "--format bytes to send each file whole"
                )
        return folders.whole_files(chain(head, files), as_text, self.encoding)

    def _rows_of_shards(self) -> Generator[Row, None, None]:
        reader = self._reader
        for file in self._tables:
            name = file.name
            with self._naming(file), reader.rows(file) as rows:
                for line, value, keep, is_short, _ in rows:
                    reader = self._later_reader
                    yield new_row((line, value, keep, is_short, name))

    @cached_property
    def _later_reader(self) -> Reader:
        """Once the names are known to be right, JSON may lack a key, as Spark leaves nulls out."""
        return self._reader._replace(columns=self._reader.columns._replace(required=()))

    def _check_later_shards(self) -> None:
        """Open each, to check its columns. A pipe opens only once, and a remote file slowly."""
        later = self._tables[1:]
        remote = [file for file in later if not file.is_local]
        local = [file for file in later if file.is_local and os.path.isfile(file.path)]
        for file in local + remote[:: -(len(remote) // _REMOTE_FILES_CHECKED + 1)]:
            with self._naming(file), self._later_reader.rows(file):
                pass

    @contextmanager
    def _naming(self, file: Place) -> Iterator[None]:
        try:
            yield
        except BadFile as error:
            if len(self._tables) == 1 or str(error).startswith(f"cannot read {file.name}:"):
                raise
            raise BadFile(f"{file.name}: {error}") from None

    def _as_prompt(self, row: Row) -> Row:
        value = row.value
        if self.template and not isinstance(value, BadRow):
            names = self.template.columns
            if self.format is Format.TEXT:
                value = self.template.fill({_TEXT: value, **(row.keep or {})})
            else:
                value = self.template.fill(cast(Any, value) if names[1:] else {names[0]: value})
        if self.schema and not isinstance(value, BadRow):
            value = self.schema.ask(value)
        return row._replace(value=value)
