"""Output that is compressed with gzip."""

import gzip
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

from ..rows import BadFile
from .staged import StagedFormat
from .writer import ExistingRecord


def gzipped(plain: StagedFormat) -> StagedFormat:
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
