"""Unpacks a compressed file, or an archive of one file."""

import io
import re
import shutil
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import cast

from fsspec.compression import compr
from fsspec.utils import infer_compression

from ..places import buffered, explaining
from ..rows import BadFile

_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh\d(1AY|\x17rE))|(?P<xz>\xfd7zXZ)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
"""The first bytes of each compression. fsspec decompresses, but would choose by the file's name.

A pipe has no name, a browser may unpack a download and leave its name, and name.parquet.gz is most
often plain Parquet. tests/files/readers/test_formats.py has files with misleading names."""
_ZIP = b"PK\x03\x04"
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


def suffix_of(name: str) -> str:
    """The ending that tells a file's format, such as .csv for a.CSV.gz."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if infer_compression(path.name) else path.suffix


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """What a compressed file holds, or else the file itself."""
    found = _COMPRESSION.match(file.peek(8))
    return buffered(compr[found.lastgroup](file, mode="rb")) if found else file


def unpacked(file: io.BufferedReader, name: str, stack: ExitStack) -> tuple[io.BufferedReader, str]:
    """A file's content, and the ending of that content's name. `stack` closes what is opened."""
    with explaining("cannot read the input"):
        content = decompressed(file)
        if not content.peek(4).startswith(_ZIP):
            return content, suffix_of(name)
        content = seekable(content, content is file, stack)
        archive = zipfile.ZipFile(content)
        if _WORKBOOK_PARTS.intersection(archive.namelist()):
            content.seek(0)
            return content, ".xlsx"
        members = [one for one in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MAC)", one)]
        if len(members) != 1:
            raise BadFile(
                f"the archive holds {len(members)} files, such as {members[:3]!r:.200}; unpack it, "
                "or name one as zip://FILE::ARCHIVE, or all as zip://::ARCHIVE"
            )
        return unpacked(buffered(archive.open(members[0])), members[0], stack)


def seekable(file: io.BufferedReader, is_stored: bool, stack: ExitStack) -> io.BufferedReader:
    """The file, or a temporary copy if it is a pipe or is not stored as it is read."""
    if is_stored and file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with explaining("cannot copy the input to a temporary file"):
        shutil.copyfileobj(file, copy)
    copy.seek(0)
    return cast(io.BufferedReader, copy)
