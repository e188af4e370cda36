"""An output at a URL. It is written locally, where it can resume, and uploaded when whole."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from .places import Place, explaining
from .resume import ResumeFile
from .rows import BadFile
from .writers.staged import partial_path

_VERSIONS = ".versions"


def working_path(output: Place) -> Path:
    """The file that a run writes: the output itself, or the local stand-in for a remote one."""
    if output.is_local:
        return Path(output.path)
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    digest = hashlib.sha256(output.name.encode()).hexdigest()[:16]
    return state / "jitney" / digest / PurePosixPath(output.path).name


def check_remote(output: Place, may_exist: bool) -> None:
    """Refuse a remote output that is in the way, or that could not be uploaded in the end."""
    kind = output.kind()
    if kind == "directory" or output.name.endswith("/"):
        raise BadFile(f"--output {output.name} must be a file, not a folder")
    if kind and not may_exist:
        raise BadFile(f"{output.name} exists; give --resume to go on with it, or --overwrite")
    folder, slash, name = output.path.rpartition("/")
    probe = f"{folder}{slash}.{name}.probe"
    with explaining(f"cannot write {output.name}"):
        output.system.pipe_file(probe, b"")
    with suppress(Exception):  # A key may be allowed to write, but not to delete.
        output.system.rm_file(probe)


@contextmanager
def uploading(output: Place, resume: bool) -> Iterator[None]:
    """Wrap a run that writes `working_path`. If it ends well, the file is uploaded and deleted."""
    path = working_path(output)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    is_begun = path.exists() or partial_path(path).exists()
    is_a_copy = resume and not is_begun and bool(output.kind())
    if is_a_copy:
        _download(output, path)
    copy = _identity(path) if is_a_copy else None
    try:
        yield
    except BaseException:
        is_unchanged = path.exists() and _identity(path) == copy
        if is_unchanged and not ResumeFile(path).path.exists():
            shutil.rmtree(path.parent)  # Nothing was added, and the copy could go stale.
        raise
    if _identity(path) != copy:
        with explaining(
            f"the output is in {path}, and --resume uploads it, but this upload failed"
        ):
            if os.path.exists(f"{path}{_VERSIONS}"):
                output.system.put_file(f"{path}{_VERSIONS}", output.path + _VERSIONS)
            elif output.system.exists(output.path + _VERSIONS):
                output.system.rm_file(output.path + _VERSIONS)
            output.system.put_file(str(path), output.path)
    shutil.rmtree(path.parent)


def _identity(path: Path) -> tuple[int, int]:
    """A run adds to the file, and a retry replaces it."""
    stat = path.stat()
    return stat.st_ino, stat.st_size


def _download(output: Place, path: Path) -> None:
    """Fetch a finished output, so that it can be checked or added to."""
    temporary = path.with_name(".download")
    with explaining(f"cannot read {output.name}"):
        output.system.get_file(output.path, str(temporary))
        if output.system.exists(output.path + _VERSIONS):
            output.system.get_file(output.path + _VERSIONS, f"{path}{_VERSIONS}")
    temporary.replace(path)
