"""Gives each request its id and its trace context, and tells of it once it has ended."""

import os
import re
import time
from functools import cached_property
from http import HTTPMethod
from typing import TYPE_CHECKING

import structlog
from fastapi import FastAPI
from starlette.routing import Mount, Route, compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...base.tracing.context import new_traceparent, read_traceparent, request_traceparent
from ..headers import header
from .metrics import Metrics
from .record import RequestRecord, current_request

if TYPE_CHECKING:
    from ...base.tracing.provider import Provider
    from .span import RequestSpan

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_METHODS = frozenset(HTTPMethod)
_POLLED = ("/healthz", "/metrics")
"""Machines ask for these all day, so they get no span, and a line only if they fail."""
_CALLER_LEFT = 499


class Recorder:
    """Wraps the whole app, so that it also sees the answer to an error that nothing caught."""

    def __init__(self, serve: ASGIApp, app: FastAPI, tracing: "Provider | None") -> None:
        """`serve` answers the requests, and `app` has the routes and the state."""
        self.serve, self.app = serve, app
        self._metrics: Metrics = app.state.metrics
        self._tracing = tracing
        self._log = structlog.get_logger().bind()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.serve(scope, receive, send)
        began = time.monotonic()
        method = scope["method"] if scope["method"] in _METHODS else "_OTHER"
        request = RequestRecord(_request_id(scope), method)
        # Two such headers are invalid, as their joined text is.
        traceparent = read_traceparent(header(scope, b"traceparent"))
        if span := self._start_span(scope["path"], method, traceparent):
            traceparent = span.traceparent
        # Tasks do not carry a context that is made only for the log. Its parent is never exported.
        request.traceparent = traceparent or new_traceparent()

        async def watched_receive() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect":
                request.status = request.status or _CALLER_LEFT
            return message

        async def marked_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                request.status = request.status or message["status"]
                request.answer_headers["X-Request-Id"] = request.request_id
                added = [
                    (k.lower().encode(), v.encode()) for k, v in request.answer_headers.items()
                ]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        recording, carrying = current_request.set(request), request_traceparent.set(traceparent)
        self._metrics.in_flight += 1
        try:
            return await self.serve(scope, watched_receive, marked_send)
        finally:
            self._metrics.in_flight -= 1
            current_request.reset(recording)
            request_traceparent.reset(carrying)
            request.seconds, request.route = time.monotonic() - began, self._route(scope)
            request.status = request.status or 500
            if request.status == _CALLER_LEFT:
                request.code = None  # Nobody got the error that ended the work.
            request.tenant, request.queue = _printable(request.tenant), _printable(request.queue)
            self._metrics.count(request)
            self._write_line(request)
            if span:
                span.end(request)

    def _start_span(self, path: str, method: str, parent: str) -> "RequestSpan | None":
        if not self._tracing or path in _POLLED:
            return None
        from .span import RequestSpan

        return RequestSpan(self._tracing, method, parent)

    def _route(self, scope: Scope) -> str | None:
        if route := scope.get("route"):
            return str(route.path)
        # The guard refuses a request before it is routed, and the page's files name no route.
        return next(
            (path for path, fits in self._routes.items() if fits.match(scope["path"])), None
        )

    @cached_property
    def _routes(self) -> dict[str, re.Pattern[str]]:
        own = {r.path: r.path_regex for r in self.app.routes if isinstance(r, Route | Mount)}
        return own | {path: compile_path(path)[0] for path in self.app.openapi()["paths"]}

    def _write_line(self, request: RequestRecord) -> None:
        is_routine = request.route in _POLLED and request.status == 200
        (self._log.debug if is_routine else self._log.info)(
            "request",
            method=request.method,
            route=request.route,
            status=request.status,
            code=request.code,
            duration_ms=round(request.seconds * 1000, 1),
            tenant=request.tenant,
            queue=request.queue,
            request_id=request.request_id,
            traceparent=request.traceparent,
        )


def _request_id(scope: Scope) -> str:
    """The caller's, if it is short and plain enough to repeat anywhere, or else a new one."""
    given = header(scope, b"x-request-id")
    return given if _REQUEST_ID.fullmatch(given) else os.urandom(16).hex()


def _printable(text: str | None) -> str | None:
    """Escape what a terminal would obey, and half a surrogate pair, which cannot be exported."""
    return text if text is None or text.isprintable() else ascii(text)[1:-1]
