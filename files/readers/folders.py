"""Reads whole files, such as photos or documents: each is one row, and its name is kept."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ..places import STANDARD_INPUT, Place
from ..rows import BadFile, BadRow, Row
from .formats import is_media
from .text import checked_text, decoded, is_binary
from .unpacking import decompressed

NAME = "name"
"""The kept cell that holds a file's path within the folder."""

_FETCHED_AT_ONCE = 8
_Content = bytes | str | BadRow


def whole_files(files: Iterator[Place], as_text: bool, encoding: str | None) -> Iterator[Row]:
    """Each file's bytes or its whole text, numbered by its place."""
    contents = _read_ahead(files, lambda file: _content(file, as_text, encoding))
    for number, (file, content) in enumerate(contents, 1):
        yield Row(number, content, {NAME: file.name})


def _read_ahead(
    files: Iterator[Place], read: Callable[[Place], _Content]
) -> Iterator[tuple[Place, _Content]]:
    """Remote files are fetched side by side, since each takes a round trip."""
    ahead = deque[tuple[Place, Future[_Content]]]()
    with ThreadPoolExecutor(_FETCHED_AT_ONCE) as pool:
        for file in files:
            while ahead and (file.is_local or len(ahead) == _FETCHED_AT_ONCE):
                earlier, content = ahead.popleft()
                yield earlier, content.result()
            if file.is_local:
                yield file, read(file)
            else:
                ahead.append((file, pool.submit(read, file)))
        yield from ((file, content.result()) for file, content in ahead)


def _content(file: Place, as_text: bool, encoding: str | None) -> _Content:
    """A remote file that cannot be fetched stops the run, since all the later ones would fail."""
    if file.is_local and file is not STANDARD_INPUT and not os.path.isfile(file.path):
        return BadRow("it is not a plain file, or a link to one")
    try:
        data = file.read()
    except BadFile as error:
        if not file.is_local:
            raise
        return BadRow(str(error))
    if not as_text:
        return data or BadRow("the file is empty")
    try:
        with decoded(decompressed(io.BufferedReader(io.BytesIO(data))), encoding) as text:
            content = text.read().removeprefix("\ufeff")
    except (OSError, UnicodeError) as error:
        if not is_media(file.name):
            return BadRow(f"it cannot be read: {error}")
    if is_media(file.name) or is_binary(content):
        return BadRow("it is not text; choose the files to read, as with --include '*.txt'")
    return checked_text(content) if content.strip() else BadRow("the file is empty")
