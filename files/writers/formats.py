"""Chooses the output's format by its name. A file never holds another format than its name says."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from ..rows import BadFile, needing_extra
from .json_lines import JSON_ARRAY, JSON_LINES
from .staged import StagedFormat
from .tables import table_format
from .writer import ExistingRecord

_TEXT_FORMATS = {".json": JSON_ARRAY, ".csv": table_format(","), ".tsv": table_format("\t")}
_UNWRITTEN = {
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".tab", ".psv"),
    *(".arrow", ".feather", ".ipc", ".orc", ".avro", ".pq", ".parq", ".lance", ".msgpack"),
    *(".npz", ".pt", ".pth", ".safetensors", ".pkl", ".pickle", ".h5", ".hdf5", ".mat"),
    *(".db", ".sqlite", ".sqlite3", ".duckdb", ".sql", ".dta", ".sav", ".rds", ".tfrecord"),
    *(".xml", ".html", ".htm", ".yaml", ".yml", ".toml", ".pdf", ".doc", ".docx", ".rtf"),
    *(".srt", ".vtt", ".png", ".jpg", ".jpeg", ".wav", ".mp3"),
    *(".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".br", ".gzip"),
}
"""Other endings, such as .out or a date, promise nothing, and so get JSON Lines."""


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def unwritten_ending(path: Path) -> str | None:
    """The end of the name, if it promises a format that jitney does not write."""
    suffix = format_suffix(path)
    if is_gzip(path):
        return f"{suffix}.gz" if suffix in {*_UNWRITTEN, ".parquet", ".npy", ".gz"} else None
    return suffix if suffix in _UNWRITTEN else None


def staged_format(path: Path, example: object = None) -> StagedFormat | None:
    """None for JSON Lines and .npy, which are written in place.

    `example` is a value like the outputs, if their types are known beforehand.
    """
    suffix = format_suffix(path)
    if is_gzip(path):
        return _gzipped(_TEXT_FORMATS.get(suffix, JSON_LINES))
    if suffix != ".parquet":
        return _TEXT_FORMATS.get(suffix)
    with needing_extra("parquet", "Parquet"):
        from .parquet import parquet_format
    return parquet_format(example)


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _gzipped(plain: StagedFormat) -> StagedFormat:
    """The format whose finished file is that of `plain`, compressed."""

    def convert(partial: BinaryIO, file: BinaryIO) -> None:
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
            plain.convert(partial, cast(BinaryIO, compressed))

    def read_finished(file: BinaryIO) -> Iterator[ExistingRecord]:
        try:
            with gzip.open(file) as unpacked:
                yield from plain.read_finished(cast(BinaryIO, unpacked))
        except (OSError, EOFError, zlib.error) as error:
            raise BadFile(f"the output is not a gzip file from jitney map: {error}") from None

    return StagedFormat(plain.partial_writer, convert, read_finished)
