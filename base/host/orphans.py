"""Starts and kills child processes, so that none outlives the process that started it."""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..log_stream import log_streams

EXIT_GRACE_S = 5.0
"""How long a worker's child may take to run its exit hooks, before it is killed."""
_PR_SET_PDEATHSIG = 1
# Looked up beforehand: between fork and exec, the loader's lock may be held by a thread now gone.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def module_launch(module: str, fds: Sequence[int], *flags: str) -> tuple[list[str], dict[str, Any]]:
    """The command and the Popen options that run one of jitney's modules as a worker's child.

    The child inherits the descriptors `fds`, and gets their numbers as its arguments. It leads a
    process group of its own, and writes to this process's logs. `flags` are for Python.
    """
    # -P keeps the user's modules from shadowing ours while the child starts.
    command = [sys.executable, "-P", *flags, "-m", module, *map(str, fds)]
    options = {"stdin": subprocess.DEVNULL, "pass_fds": fds, "start_new_session": True}
    return command, options | {name: one.for_children() for name, one in log_streams.items()}


def kill_group(group: int) -> None:
    """Kill a child that leads a process group, with all that it has started, if any is left."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def signal_when_orphaned(signal_number: int) -> None:
    """Have the kernel signal this process when its parent dies. Only Linux can."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal_number)


@contextmanager
def kill_group_when_orphaned(group: int) -> Iterator[None]:
    """Have the kernel kill a process group when the block ends, or this process dies. Linux only.

    When one end of a pipe closes, the owner of the other is signalled. This process holds both
    ends, so nothing in the group has to be alive, or to get the GIL, for that to happen.
    """
    ends = os.pipe()
    try:
        for end in ends if sys.platform == "linux" else ():
            with suppress(ProcessLookupError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
    finally:
        for end in ends:
            os.close(end)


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

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def last_words(self) -> str:
        return self.output().strip().rpartition("\n")[2]
