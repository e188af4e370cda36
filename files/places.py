"""Finds and opens files, on this machine or at any URL that fsspec knows.

Only the person who runs a command names a place. Nothing here is ever given a row's own text.
"""

import glob
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import known_implementations
from fsspec.utils import glob_translate

from .rows import BadFile

_URL = re.compile(r"(\w+::)*[a-z][\w+.-]+://")
_SECRETS = re.compile(r"(?<=://)[^/@\s]*:[^/\s]*@|\?[^\s'\"=/]+=[^\s'\"]*")
"""A URL's user and password, or its query, which may hold a signature."""
_WILD_PART = re.compile(r"[^/]*[*?[].*")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_REQUEST_BYTES = 2**20
_SMALL_BYTES = 2**21
"""A remote file up to this size is fetched in one request, however it is then read."""
_LOCAL = LocalFileSystem()


class Place(NamedTuple):
    """A file or a folder, which need not exist."""

    system: Any
    """The fsspec file system that it is in."""
    path: str
    name: str
    """What records and messages call it. It holds no password."""

    @classmethod
    def at(cls, location: str) -> Self:
        """The place of a path or a URL. Raises BadFile if the URL's back end is missing."""
        if not _URL.match(location) or os.path.lexists(location):
            return cls(_LOCAL, location, _printable(location))
        name = without_secrets(location)
        for protocol in re.findall(r"(?:^|::)([\w+.-]+)(?=://|::)", location):
            _import_back_end(protocol, name)
        with explaining(f"cannot open {name}"):
            system, path = fsspec.url_to_fs(location)
        return cls(system, path, name)

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def key(self) -> tuple[int, str]:
        """It is the same however the place was typed."""
        return id(self.system), os.path.abspath(self.path) if self.is_local else self.path

    def kind(self) -> str | None:
        """Either "directory" or "file", or None if there is nothing. A pipe counts as a file."""
        if self.is_local:
            is_there = os.path.lexists(self.path)
            return "directory" if os.path.isdir(self.path) else "file" if is_there else None
        with explaining(f"cannot reach {self.name}"):
            try:
                return "directory" if self.system.info(self.path)["type"] == "directory" else "file"
            except FileNotFoundError as error:
                if isinstance(error.__cause__, OSError):  # HTTP calls a lost connection that too.
                    raise error.__cause__ from None
                return None

    def open(self) -> io.BufferedReader:
        """The file's bytes. Whatever goes wrong in reading them is an OSError."""
        if self is STANDARD_INPUT:
            return cast(io.BufferedReader, sys.stdin.buffer)
        with explaining(f"cannot read {self.name}"):
            if self.is_local:
                return open(self.path, "rb")
            # A read-ahead would be wasted on Parquet, whose columns are read side by side.
            file = self.system.open(self.path, "rb", cache_type="none")
            if 0 < (getattr(file, "size", None) or 0) <= _SMALL_BYTES:
                with file:
                    return buffered(io.BytesIO(file.read()))
            return buffered(file)

    def read(self) -> bytes:
        with explaining(f"cannot read {self.name}"):
            if not self.is_local:
                return bytes(self.system.cat_file(self.path))
            with self.open() as file:
                return file.read()

    def files(self, within: str = "") -> Iterator["Place"]:
        """The files in this folder and below it, less hidden ones, in order of their names.

        Each is named by its path in the folder, after `within`.
        """
        root = self.path.rstrip("/") + "/" if self.path else ""
        with explaining(f"cannot read {self.name}"):
            if self.is_local:
                paths = _walk(root)
            else:
                found = (path for path in self.system.find(self.path) if not path.endswith("/"))
                paths = iter(sorted(found, key=_parts))
                self.system.invalidate_cache()  # Opening each file would search all of the list.
            for path in paths:
                name = path.removeprefix(root)
                if not any(map(_is_hidden, _parts(name))):
                    yield Place(self.system, path, within + _printable(name))

    def matches(self) -> Iterator[tuple["Place", bool]]:
        """What this glob matches, less hidden files, and whether each is a folder."""
        (fixed, rest), typed = self._split_glob(os.path.abspath), _WILD_PART.sub("", self.name)
        with explaining(f"cannot read {self.name}"):
            found = self.system.glob(glob.escape(fixed) + rest, detail=True)
            self.system.invalidate_cache()
        for path, details in found.items():
            name, is_folder = path.removeprefix(fixed), details["type"] == "directory"
            # After **, a folder's files are matches themselves.
            if not any(map(_is_hidden, _parts(name))) and not (is_folder and "**" in self.path):
                yield Place(self.system, path, typed + _printable(name)), is_folder

    def holds(self, other: "Place") -> bool:
        """Whether reading this file, folder or glob would read `other`, once that exists."""
        if self.is_local and other.is_local:
            ours, theirs = os.path.realpath(self.path), os.path.realpath(other.path)
            if os.path.isfile(ours) and os.path.isfile(theirs):
                return os.path.samefile(ours, theirs)
        elif type(self.system) is type(other.system):
            ours, theirs = self.path, other.path
        else:
            return False
        if theirs == ours or theirs.startswith(ours.rstrip("/") + "/"):
            return True
        if not glob.has_magic(self.path) or self.kind():
            return False
        fixed, rest = self._split_glob(os.path.realpath)
        pattern = glob.escape(fixed) + rest
        return any(re.match(_translate(one), theirs) for one in (pattern, f"{pattern}/**"))

    def _split_glob(self, resolve: Callable[[str], str]) -> tuple[str, str]:
        """The folder before the first wildcard, and the rest. Its full path may have brackets."""
        fixed = _WILD_PART.sub("", self.path)
        rest = self.path.removeprefix(fixed)
        return os.path.join(resolve(fixed), "") if self.is_local else fixed, rest


STANDARD_INPUT = Place(_LOCAL, "", "standard input")


def find(locations: Sequence[str]) -> list[tuple[Place, bool]]:
    """What these paths, URLs and globs name, in order of name, and whether each is a folder."""
    if "-" in locations:
        if len(locations) > 1:
            raise BadFile("standard input cannot be read together with files")
        return [(STANDARD_INPUT, False)]
    found = {}
    for place in map(Place.at, locations):
        if kind := place.kind():
            found[place.key] = place, kind == "directory"
        elif not glob.has_magic(place.name):
            raise BadFile(f"cannot read {place.name}: No such file or directory")
        elif matches := {one[0].key: one for one in place.matches()}:
            found |= matches
        else:
            raise BadFile(f"no file matches {place.name}")
    return sorted(found.values(), key=lambda one: _parts(one[0].name))


def included(files: Iterator[Place], patterns: Sequence[str]) -> Iterator[Place]:
    """The files whose names end as one of the globs says, in any case."""
    either = "|".join(_translate(f"**/{pattern}") for pattern in patterns)
    matches = re.compile(either, re.IGNORECASE).match
    return (file for file in files if matches(file.name.replace("://", "/").lstrip("/")))


def without_secrets(text: str) -> str:
    return _SECRETS.sub("", text)


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn a file system's error into BadFile. Each back end has classes of its own for them."""
    try:
        yield
    except BadFile:
        raise
    except Exception as error:
        raise BadFile(f"{what}: {_cause(error)}") from None


def buffered(file: Any) -> io.BufferedReader:
    """A back end's or a decompressor's file as an ordinary one, whose errors are all OSError."""
    return io.BufferedReader(_Foreign(file), _REQUEST_BYTES)


class _Foreign(io.RawIOBase):
    """Passes reads on to a file object of any library."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._read = getattr(file, "read1", file.read)  # A pipe gives what it has.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return int(self._file.tell())

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read(len(buffer))
        except Exception as error:
            raise OSError(_cause(error)) from None
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        self._file.close()


def _import_back_end(protocol: str, name: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise BadFile(f"cannot open {name}: no back end is known for {protocol}://") from None
    except ImportError as error:
        module = getattr(error.__cause__, "name", None) or known_implementations[protocol]["class"]
        package = module.partition(".")[0]
        raise BadFile(f"{protocol}:// needs {package}; run `pip install {package}`") from None


def _walk(folder: str) -> Iterator[str]:
    """Links to folders are not followed.

    fsspec would hold each file's details, which for a million photos takes a gigabyte, and it
    passes over a folder that it may not read.
    """
    for name in sorted(os.listdir(folder)):
        path = folder + name
        if os.path.isdir(path) and not os.path.islink(path) and not _is_hidden(name):
            yield from _walk(path + "/")
        else:
            yield path


def _translate(pattern: str) -> str:
    with explaining(f"{pattern} is not a glob"):
        return str(glob_translate(pattern))


def _cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return without_secrets(text)


def _parts(path: str) -> list[str]:
    return path.split("/")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
