"""Chooses the output's format by its name. A file never holds another format than its name says."""

from pathlib import Path

from ..rows import needing_extra
from .compressed import gzipped
from .json_lines import JSON_ARRAY, JSON_LINES
from .staged import StagedFormat
from .tables import table_format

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
        return gzipped(_TEXT_FORMATS.get(suffix, JSON_LINES))
    if suffix != ".parquet":
        return _TEXT_FORMATS.get(suffix)
    with needing_extra("parquet", "Parquet"):
        from .parquet import parquet_format
    return parquet_format(example)


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
