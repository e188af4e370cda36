"""Logs go to standard error with UTC times: JSON lines, or readable ones on a terminal.

No caller logs a payload, a handler's error message (it may quote one) or a password.
"""

import sys

import structlog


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
