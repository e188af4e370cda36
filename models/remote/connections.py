"""The server's URL and secret, which no message quotes, and the connections to it."""

import os
import re
from typing import Any

import aiohttp
from yarl import URL

from ...base.engine import current_task
from ...base.errors import StartError
from ...base.version import VERSION

CONNECT_S = 10.0
KEEP_ALIVE_S = 2.0
"""Less than servers keep an idle connection, so that none is closed just as a request is sent."""
TIMEOUT_SHARE = 0.9
"""The share of batch_timeout_s after which a request that brings nothing new is given up."""
NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
LOST = (aiohttp.ClientError, OSError, aiohttp.http.HttpProcessingError)


def read_url(text: object, otherwise: str) -> URL:
    """Raises StartError with the message `otherwise`, unless it is an HTTP or HTTPS URL."""
    try:
        url = URL(text) if isinstance(text, str) else URL()
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise StartError(otherwise)
    return url


def read_secret(variable: object, option: str, kind: str) -> str:
    """The value of the environment variable that an option names."""
    secret = os.environ.get(str(variable), "").strip()
    if not re.fullmatch(r"[!-~]+", secret):
        # What does not look like a variable's name may be the secret itself.
        named = f" {variable}" if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)*", str(variable)) else ""
        raise StartError(
            f"{option} must name an environment variable that holds the {kind}; "
            f"the variable{named} is {'not one word of ASCII' if secret else 'not set, or empty'}"
        )
    return secret


def new_session(headers: dict[str, str], **pooling: Any) -> aiohttp.ClientSession:
    """It limits only the time to connect, since each handler limits the wait for an answer."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **pooling),
        headers={"User-Agent": f"jitney/{VERSION}", **headers},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S),
    )


def task_headers() -> dict[str, str]:
    """The headers of the post for the current task, which carry its trace on to the server."""
    traceparent = current_task.get().traceparent
    trace = {"traceparent": traceparent} if traceparent else {}
    return {"Content-Type": "application/json"} | trace
