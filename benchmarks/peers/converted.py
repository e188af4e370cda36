"""Models in the engines' own formats. They stay in the peers' environment until it changes."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .job import Job


def converted(job: Job, write: Callable[[Job, Path], object]) -> Path:
    """The folder that `write` has filled for this contender, in this run or an earlier one."""
    folder = Path(sys.prefix, "converted", job.contender)
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            Path(scratch, "model").mkdir()
            write(job, Path(scratch, "model"))
            with suppress(OSError):  # Another run has just done the same.
                Path(scratch, "model").rename(folder)
    return folder
