"""Runs only the failed rows of a finished output again, and puts the new records in their places.

The whole input is first matched against the output. The new records then gather in a temporary
file. In the end they are merged with the old ones into a copy, which replaces the output in one
step. So the output is whole at every moment.
"""

import fcntl
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from .finished import Record, as_stored, read_records
from .outputs import Output, is_record_of, writer_for
from .places import Place
from .prompts import Schema
from .remote_output import uploading, working_path
from .resume import ResumeFile
from .rows import BadFile, BadRow, Row, describe_place
from .versions import OutputVersion
from .writers.formats import staged_format
from .writers.journal import JournalWriter, read_journal
from .writers.staged import partial_path
from .writers.writer import Writer

_UNFINISHED = "finish it with --resume first"


class Retried(Output):
    """Takes a new record for each of the `failed_rows`, in their order."""

    def __init__(
        self, journal: BinaryIO, rows: Iterator[Row], version: OutputVersion, schema: Schema | None
    ) -> None:
        super().__init__(JournalWriter(journal), "", None, schema)
        self.failed_rows = rows
        self._version = version


def check_retry(location: str | None, resume: bool, overwrite: bool) -> None:
    """Refuse, before any work is done, what --retry-failed cannot go with."""
    if not location or resume or overwrite:
        raise BadFile("--retry-failed needs --output, and cannot go with --resume or --overwrite")
    place = Place.at(location)
    path = working_path(place)
    if ResumeFile(path).path.exists() or partial_path(path).exists():
        raise BadFile(f"the run that writes {place.name} has not ended; {_UNFINISHED}")
    if not (path.is_file() or (not place.is_local and place.kind())):
        raise BadFile(f"--retry-failed needs the output of an earlier run; {place.name} is none")


@contextmanager
def open_for_retry(location: str, rows: Iterator[Row], schema: Schema | None) -> Iterator[Retried]:
    """The records that are added replace the old ones in the end, even if the run is cut short."""
    place = Place.at(location)
    path = working_path(place)
    with (
        nullcontext() if place.is_local else uploading(place, resume=True),
        path.open("r+b") as locked,
        TemporaryFile(dir=path.parent) as failed_rows,
        TemporaryFile(dir=path.parent) as journal,
    ):
        try:
            fcntl.flock(locked, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadFile(f"another jitney map is writing {path}") from None
        head = [*islice(rows, 1)]
        has_files = any(row.file for row in head)
        version = _set_failed_aside(path, chain(head, rows), has_files, failed_rows)
        output = Retried(journal, _unpickled(failed_rows), version, schema)
        try:
            yield output
        finally:
            if output.rows:
                with _rewriting(path, schema) as writer:
                    output.failed = _merge(read_records(path, has_files), journal, writer)


def _set_failed_aside(
    path: Path, rows: Iterator[Row], has_files: bool, aside: BinaryIO
) -> OutputVersion:
    """Check each row against its record. Returns the version that the outputs hold."""
    recorded: str | None = None
    for row, record in zip_longest(rows, read_records(path, has_files)):
        if not record:
            raise BadFile(f"{path} has no record for {describe_place(row)}; {_UNFINISHED}")
        row = row and as_stored(path, row)
        if not (row and is_record_of(row, record.line, record.file) and _keeps_alike(row, record)):
            where = f"at {describe_place(row)}" if row else "at its end"
            raise BadFile(
                f"the input, {where}, is not what the output was made from, or is read with other "
                "options"
            )
        if record.code:
            pickle.dump(row, aside)
        else:
            recorded = record.model_version or ""
    version = OutputVersion(path)
    version.begin(recorded is not None, recorded or "")
    return version


def _keeps_alike(row: Row, record: Record) -> bool:
    """A row that cannot be read, now or in the earlier run, keeps nothing."""
    if isinstance(row.value, BadRow) or (record.code and not record.keep):
        return True
    return [*(row.keep or ())] == [*(record.keep or ())]


def _unpickled(file: BinaryIO) -> Iterator[Row]:
    file.seek(0)
    with suppress(EOFError):
        while True:
            yield pickle.load(file)


@contextmanager
def _rewriting(path: Path, schema: Schema | None) -> Iterator[Writer]:
    """A writer whose records replace the output, if nothing goes wrong."""
    staged, target = staged_format(path, schema and schema.example()), path.resolve()
    copy = target.with_name(target.name + ".partial-new")
    with ExitStack() as stack:
        stack.callback(copy.unlink, missing_ok=True)
        file = stack.enter_context(copy.open("w+b"))
        shutil.copymode(target, copy)
        records = stack.enter_context(TemporaryFile(dir=path.parent)) if staged else file
        writer = staged.partial_writer(records) if staged else writer_for(path, file)
        yield writer
        writer.flush(finished=True)
        if staged:
            records.seek(0)
            staged.convert(records, file)
        file.flush()
        os.fsync(file.fileno())
        copy.replace(target)


def _merge(old: Iterator[Record], journal: BinaryIO, writer: Writer) -> int:
    """Returns how many rows have failed now."""
    new, failed = (Record(**record) for record, _ in read_journal(journal)), 0
    for earlier in old:
        record = next(new, earlier) if earlier.code else earlier
        row = Row(record.line or 0, None, record.keep, file=record.file)
        version = record.model_version or ""
        try:
            if not record.code:
                writer.write(row, record.output, version)
        except BadRow as error:
            if record is earlier:
                raise BadFile(f"the new outputs are unlike an earlier one: {error}") from None
            record = record._replace(error=str(error), code=error.code)
        if record.code:
            failed += 1
            writer.write_failure(row, record.error or "", record.code, version)
    return failed
