"""Importing is most of a short command's time, so each imports only what it needs, and quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ..base.errors import StartError


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Modules last as long as the process, so the collector need not search them, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        with long_lived_imports():
            yield
    except ModuleNotFoundError as error:
        raise StartError(
            f"{feature} needs {error.name}; install jitney with its [{extra}] extra"
        ) from None
