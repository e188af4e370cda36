"""What a request must pass before a byte of its body is read: its key and its size."""

import ipaddress
import re
from functools import lru_cache

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...config import GatewaySettings
from ...config.built_ins import HOW_TO_COMPRESS
from .. import limits
from ..access.record import current_request
from ..errors import RETRY_LATER, ApiError, answer_error, shorten
from ..headers import header
from ..http.connections import OVER_LIMIT
from ..http.form import file_too_large
from .callers import Caller, current_caller
from .keyring import Keyring

DOCS_FILES = "/docs/files"
_OPEN_PATHS = {"/", "/healthz", "/docs", "/openapi.json"} | {
    f"{DOCS_FILES}/{name}" for name in ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")
}
_OPERATOR = Caller()
_PROXY_HEADER = re.compile(
    rb"(x-(original-)?)?forwarded(-.*)?|via|x-envoy-.*|.*-(real|client|connecting)-ip"
)


class Guard:
    """Middleware that identifies each caller, and refuses bad keys and oversized bodies."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring
        self._max_bytes = settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Routes match the path as it was sent, so that %2F in a name is not taken for a slash.
        scope["path"] = scope["raw_path"].decode("latin-1")
        max_bytes = self._max_bytes
        if scope["path"] == "/v1/files":
            max_bytes = limits.MAX_FILE_BYTES + limits.SMALL_BODY_BYTES
        if scope["path"] in _OPEN_PATHS:
            return await self._app(scope, self._limited(scope, receive, max_bytes), send)
        try:
            calling = current_caller.set(await self._admit(scope, max_bytes))
        except Exception as error:
            return await answer_error(error, scope, receive, send)
        try:
            return await self._app(scope, self._limited(scope, receive, max_bytes), send)
        finally:
            current_caller.reset(calling)

    async def _admit(self, scope: Scope, max_bytes: int) -> Caller:
        caller = _OPERATOR
        if OVER_LIMIT in scope.get("state", ()):
            message = "the gateway has max_connections open; retry shortly"
            raise ApiError(503, "busy", message, headers=RETRY_LATER | {"Connection": "close"})
        if self._keyring:
            given = header(scope, b"authorization") or f"Bearer {header(scope, b'x-api-key')}"
            caller = await self._keyring.identify(given)
            current_request.get().tenant = caller.tenant
        else:
            _refuse_forwarded(scope)
            _refuse_web_pages(scope)
        if int(header(scope, b"content-length") or 0) > max_bytes:
            raise self._too_large(scope, max_bytes)
        return caller

    def _limited(self, scope: Scope, receive: Receive, max_bytes: int) -> Receive:
        """A chunked body declares no length, so it is counted as it comes."""
        count = 0

        async def limited() -> Message:
            nonlocal count
            message = await receive()
            count += len(message.get("body", b""))
            if count > max_bytes:
                raise self._too_large(scope, max_bytes)
            return message

        return limited

    def _too_large(self, scope: Scope, max_bytes: int) -> ApiError:
        if max_bytes != self._max_bytes:
            return file_too_large()
        message = f"the body is over max_body_bytes, which is {self._max_bytes}"
        if scope["path"] == "/v1/audio/transcriptions":
            message += HOW_TO_COMPRESS
        return ApiError(413, "body_too_large", message)


def _refuse_forwarded(scope: Scope) -> None:
    """Refuse a request that came through a proxy, when the gateway has no key.

    Without a key, every caller is the operator, and the gateway listens only on loopback. A reverse
    proxy on this machine would give those rights to everyone who can reach the proxy.
    """
    names = [name for name, _ in scope["headers"] if _PROXY_HEADER.fullmatch(name)]
    signs = [f"has the header {shorten(name.decode('latin-1'))}" for name in names]
    if scope["http_version"] == "1.0":  # A bare proxy_pass of nginx has only this sign.
        signs.append("uses HTTP/1.0")
    if signs:
        message = (
            "with no api_key, the gateway refuses requests that came through a proxy, "
            f"and this one {signs[0]}; set JITNEY_API_KEY"
        )
        raise ApiError(403, "forwarded_request", message)


def _refuse_web_pages(scope: Scope) -> None:
    """Refuse a request from another site's web page, when the gateway has no key.

    Any page that is open in a browser on this machine can send requests to loopback.
    """
    host = header(scope, b"host").lower() or "localhost"
    if not _names_loopback(host):  # A page can point a name of its own at 127.0.0.1.
        message = "with no api_key, the gateway answers only to localhost and its addresses"
        raise ApiError(403, "wrong_host", message)
    for origin in (
        value.decode("latin-1") for name, value in scope["headers"] if name == b"origin"
    ):
        if origin.lower() not in (f"http://{host}", f"https://{host}"):
            message = f"with no api_key, the gateway refuses web pages from {shorten(origin)!r}"
            raise ApiError(403, "wrong_origin", message)


@lru_cache(maxsize=16)
def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"
