"""A child process must not outlive the process that started it."""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
# Looked up beforehand: between fork and exec, the loader's lock may be held by a thread now gone.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def signal_when_orphaned(signal_number: int) -> None:
    """Have the kernel signal this process when its parent dies. Only Linux can."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal_number)


class Child(subprocess.Popen[bytes]):
    """A server that writes to a log, and is signalled if its parent dies.

    It has a session of its own, so that Ctrl-C reaches only the parent, which stops it in turn.
    """

    def __init__(self, command: Sequence[str], log: Path, if_orphaned: int, **options: Any) -> None:
        self._log = log
        with log.open("ab") as output:
            super().__init__(
                command,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=partial(signal_when_orphaned, if_orphaned),
                **options,
            )

    def last_words(self) -> str:
        return self._log.read_text(errors="replace").strip().rpartition("\n")[2]
