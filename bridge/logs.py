"""What the bridge keeps out of the log: Celery's own lines, and warnings that would repeat."""

import logging
from functools import lru_cache

import structlog

from .previews import shorten

log = structlog.get_logger()


def silence_celery() -> None:
    """Celery logs payloads, URLs and handlers' messages. What matters is logged where caught."""
    for name in ("celery", "kombu"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False


def warn_once(event: str, **fields: str) -> None:
    """Log a warning unless the same one was logged lately. A producer may choose the fields."""
    _warn(event, *((name, shorten(text)) for name, text in fields.items()))


@lru_cache(maxsize=1024)
def _warn(event: str, *fields: tuple[str, str]) -> None:
    log.warning(event, **dict(fields))
