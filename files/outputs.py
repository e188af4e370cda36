"""The output of a run: exactly one record for each input row, in order.

An output file therefore tells by itself how far a run got. To resume, its records are matched
against the input, and only then is an incomplete last record cut off.
"""

import fcntl
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import repeat
from pathlib import Path
from typing import BinaryIO

from .places import Place
from .prompts import Schema
from .remote_output import check_remote, uploading, working_path
from .resume import ResumeFile, ResumePoint
from .rows import BadFile, BadRow, Row, describe_place
from .versions import OutputVersion
from .writers.formats import is_gzip, is_npy, staged_format, unwritten_ending
from .writers.json_lines import JsonLinesWriter, begins_a_record
from .writers.staged import FinishedOutput, StagedWriter, partial_path
from .writers.writer import Writer

_AFRESH = "give --overwrite to start afresh"
_IF_OLDER = (
    ". Version 0.2 began this run, and misread some files. If the input is unchanged, you can "
    "keep the records and go on: for a table, add --quoting csv; for other input, delete {}"
)


class Output:
    """An open output in any format. It writes a record for each row, and counts the rows.

    Given its `path`, it keeps to one model version over all runs, and stores its ResumePoint at
    each save, until the run has finished. Given a `schema`, it records the value in each answer.
    """

    def __init__(
        self, writer: Writer, origin: str, path: Path | None = None, schema: Schema | None = None
    ) -> None:
        self.failed = 0
        self.last_row = Row(0, None)
        self._schema = schema
        self._writer = writer
        self._point = ResumePoint(origin)
        self._resume_file = ResumeFile(path) if path else None
        self._version = OutputVersion(path) if path else None
        self._recorded_version = ""

    @property
    def rows(self) -> int:
        return self._point.rows

    def add(self, row: Row, outcome: object, fields: Mapping[str, str] = {}) -> str | None:
        """Record a row's output or error. Returns why it failed, if it did.

        The record holds the row's line and kept cells. Its value counts only for resuming.
        `fields` are those of its result. Raises ModelVersionChanged, having written nothing.
        """
        model_version = fields.get("model_version", "")
        if isinstance(row.value, BadRow):
            outcome = row.value
        if not isinstance(outcome, Exception):
            if self._version:
                self._version.check(fields)
            if self._schema:
                outcome = self._schema.read_answer(outcome)
        if not isinstance(outcome, Exception):
            try:
                self._writer.write(row, outcome, model_version)
            except BadRow as error:
                outcome = error
        reason = None
        if isinstance(outcome, Exception):
            reason = str(outcome).encode(errors="backslashreplace").decode()
            code = getattr(outcome, "code", "cancelled")
            self._writer.write_failure(row, reason, code, model_version)
        self._count(row, reason is not None)
        return reason

    def add_all(
        self, rows: list[Row], outcomes: list[object], fields: Mapping[str, str]
    ) -> list[tuple[Row, str]]:
        """`add` for rows whose results share their fields. Returns those that failed, and why."""
        has_errors = any(issubclass(kind, Exception) for kind in {*map(type, outcomes)})
        if len(rows) > 1 and not (has_errors or self._schema):
            if self._version:
                self._version.check(fields)
            if self._writer.write_together(rows, outcomes, fields.get("model_version", "")):
                self._point, self.last_row = self._point.after(*rows), rows[-1]
                return []
        reasons = zip(rows, map(self.add, rows, outcomes, repeat(fields)), strict=True)
        return [(row, reason) for row, reason in reasons if reason is not None]

    def skip_written(self, rows: Iterator[Row]) -> None:
        """Advance `rows` past those that an earlier run has written, and check that they match."""
        assert self._resume_file
        saved, origin = self._resume_file.load(), self._point.origin
        if saved and saved.origin != origin:
            raise BadFile(f"the output was begun by {saved.origin}, not {origin}; {_AFRESH}")
        is_older = bool(saved and not saved.version)
        earlier = self._point  # As version 0.2 would have reached it.
        for line, failed, model_version, file in self._writer.read_existing():
            if not failed:
                self._recorded_version = model_version
            row = next(rows, None)
            if row:
                self._count(row, failed)
            if row and is_older:
                earlier = earlier.after(Row(row.line, BadRow()) if row.is_short else row)
            # Without a saved point, only the records' own line numbers can be checked.
            checksum = (earlier if is_older else self._point).checksum
            changed = saved and saved.rows == self.rows and saved.checksum != checksum
            if not row or changed or not is_record_of(row, line, file):
                raise BadFile(
                    f"the input, up to {describe_place(self.last_row)}, is not what the output was "
                    f"made from, or is read with other options; {_AFRESH}"
                    + (_IF_OLDER.format(self._resume_file.path) if is_older else "")
                )

    def begin(self) -> None:
        """Call this before the first `add`, once the file has only the records that it keeps."""
        assert self._version
        self._version.begin(self.rows > self.failed, self._recorded_version)
        self.save()

    def save(self, finished: bool = False) -> None:
        """Flush the records, and then update the resume file, or delete it if `finished`."""
        self._writer.flush(finished)
        if self._resume_file and finished:
            self._resume_file.delete()
        elif self._resume_file:
            self._resume_file.save(self._point)

    def _count(self, row: Row, failed: bool) -> None:
        self._point = self._point.after(row)
        self.failed += failed
        self.last_row = row


def check_output(
    location: str | Path | None,
    sources: str | Sequence[str] | None,
    resume: bool,
    overwrite: bool,
    keeps: bool = False,
) -> None:
    """Refuse, before any work is done, what would destroy a file or cannot be written.

    `sources` are where the rows come from, if from files. `keeps` says that --keep was given.
    """
    if location == "":
        raise BadFile("--output is given an empty name")
    place = Place.at(str(location)) if location else None
    path = working_path(place) if place else None
    if resume and (overwrite or not path or _is_device(path)):
        raise BadFile("--resume needs a file as --output, and cannot go with --overwrite")
    if overwrite and not path:
        raise BadFile("--overwrite applies only to a file that --output names")
    if not (place and path):
        return
    if place.is_local and (path.is_dir() or not path.parent.is_dir()):
        raise BadFile(f"--output {path} must be a file in a folder that exists")
    if ending := unwritten_ending(path):
        raise BadFile(
            f"jitney does not write {ending} files; give --output a name that ends in .jsonl, "
            ".json, .csv or .tsv, each with or without .gz, or in .parquet or .npy"
            + (_how_to_rename(path) if resume else "")
        )
    staged = staged_format(path)
    if _is_device(path) and (staged or is_npy(path)):
        raise BadFile(f"{path} is a pipe or a device, which takes only JSON Lines; name it .jsonl")
    if keeps and is_npy(path):
        raise BadFile("a .npy file cannot hold what --keep copies; write .parquet or JSON Lines")
    for source in [sources] if isinstance(sources, str) else sources or ():
        if Place.at("/dev/stdin" if source == "-" else source).holds(place) and not _is_device(
            path
        ):
            raise BadFile(f"--output {place.name} is the input, or in its folder or its glob")
    if resume and staged and staged.partial_writer is not JsonLinesWriter and _has_records(path):
        raise BadFile(f"{path} is not a Parquet file{_how_to_rename(path)}")
    for file in (path, partial_path(path)) if staged else (path,):
        if _has_content(file) and not (resume or overwrite):
            raise BadFile(f"{file} exists; give --resume to go on with it, or --overwrite")
    if not place.is_local:
        check_remote(place, may_exist=resume or overwrite)


@contextmanager
def open_output(
    location: str | Path | None,
    origin: str,
    resumed: Iterator[Row] | None,
    schema: Schema | None = None,
) -> Iterator[Output]:
    """Open and lock the output at a path or a URL, or use standard output if there is none.

    `origin` says in words what computes the outputs. To resume, pass the input's rows as
    `resumed`: they are advanced past those that the file already has. Otherwise it is emptied.
    """
    if not location:
        yield Output(JsonLinesWriter(sys.stdout.buffer), origin, None, schema)
        return
    place = Place.at(str(location))
    with (
        nullcontext() if place.is_local else uploading(place, resumed is not None),
        _open_file(working_path(place), origin, resumed, schema) as output,
    ):
        yield output


@contextmanager
def _open_file(
    path: Path, origin: str, resumed: Iterator[Row] | None, schema: Schema | None
) -> Iterator[Output]:
    if _is_device(path):
        with path.open("wb") as device:
            yield Output(JsonLinesWriter(device), origin, None, schema)
        return
    staged = staged_format(path, schema and schema.example())
    written = opened = partial_path(path) if staged else path
    if staged and resumed and _has_content(path) and not written.exists():
        if staged.partial_writer is not JsonLinesWriter or not _has_records(path):
            output = Output(FinishedOutput(path, staged), origin, path)
            output.skip_written(resumed)
            yield output
            return
        opened = path  # Version 0.2 wrote JSON Lines under this name. They become the partial file.
    opened.touch()
    with opened.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadFile(f"another jitney map is writing {path}") from None
        writer = StagedWriter(file, path, staged) if staged else writer_for(path, file)
        output = Output(writer, origin, path, schema)
        if resumed:
            output.skip_written(resumed)
        if opened != written:
            opened.rename(written)
        file.truncate(file.tell())
        output.begin()
        yield output


def writer_for(path: Path, file: BinaryIO) -> Writer:
    if not is_npy(path):
        return JsonLinesWriter(file)
    from .writers.vectors import VectorWriter  # It needs NumPy, which is slow to import.

    return VectorWriter(file)


def _how_to_rename(path: Path) -> str:
    """How to go on with a run that has left JSON Lines under another format's name, if one has."""
    if not _has_records(partial_path(path) if is_gzip(path) else path):
        return ""
    name = f"{path}.jsonl.gz" if is_gzip(path) else f"{path}.jsonl"
    moves = [
        shlex.join(["mv", f"{path}{end}", f"{name}{end}"])
        for end in ("", ".partial", ".resume")
        if os.path.exists(f"{path}{end}")
    ]
    return (
        f". An earlier version has written JSON Lines there. To go on with them, run "
        f"`{' && '.join(moves)}`, and then this command with `--output {shlex.quote(name)}`"
    )


def is_record_of(row: Row, line: int | None, file: str | None) -> bool:
    """A .npy file stores no place, and a table may have put an apostrophe before a file's name."""
    return line is None or (
        line == row.line and (not row.file or file in (row.file, f"'{row.file}"))
    )


def _is_device(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _has_records(path: Path) -> bool:
    """Whether a file holds records as plain JSON Lines."""
    if not _has_content(path):
        return False
    with path.open("rb") as file:
        start = file.read(16)
    return start.startswith(b"{") and begins_a_record(start)
