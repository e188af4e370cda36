"""A child process must not outlive the worker that started it."""

import ctypes
import sys

_PR_SET_PDEATHSIG = 1


def signal_when_orphaned(signal_number: int) -> None:
    """Have the kernel signal this process when its parent dies. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)
