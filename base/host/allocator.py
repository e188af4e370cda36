"""Tells glibc's allocator how much freed memory to keep. Other C libraries are left alone."""

import ctypes
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory(largest_block: int, total: int) -> None:
    """Larger blocks, and what is free beyond the total, go back to the system at once."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # Not every C library has mallopt.
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, largest_block)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, total)


def return_freed_memory() -> None:
    """Give back every free page now, even those that lie between blocks in use."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
