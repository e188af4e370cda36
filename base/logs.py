"""Logs go to standard error with UTC times: JSON lines, or readable ones on a terminal.

No caller logs a payload, a handler's error message (it may quote one) or a password.
"""

import atexit
import io
import sys
from functools import partial

import structlog

from .log_stream import LogStream, log_streams


def start_logs(level: str, style: str) -> None:
    """For a server: from here on, a reader of standard error that stops cannot block it."""
    for name in ("stderr", "stdout"):
        if (stream := getattr(sys, name)) and name not in log_streams:
            log_streams[name] = LogStream(stream.fileno(), partial(_tell_of_dropped, name))
            atexit.register(log_streams[name].finish)
    raw: io.RawIOBase = log_streams["stderr"]
    sys.stderr = io.TextIOWrapper(raw, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    configure_logs(level, style)


def _tell_of_dropped(stream: str, count: int) -> None:
    structlog.get_logger().error("log_lines_dropped", stream=stream, count=count)


def configure_logs(level: str, style: str) -> None:
    terminal = sys.stderr.isatty()
    readable = style == "console" or (style == "auto" and terminal)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            # Plain tracebacks: the rich kind prints local variables, and so payloads.
            structlog.processors.format_exc_info,
            structlog.dev.ConsoleRenderer(
                colors=terminal, exception_formatter=structlog.dev.plain_traceback
            )
            if readable
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
