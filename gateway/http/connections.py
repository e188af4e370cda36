"""The limits on connections: how many there may be, and how long and large a request's headers."""

import asyncio
from typing import Any

import structlog
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .. import limits

log = structlog.get_logger()

OVER_LIMIT = "is_over_max_connections"
"""This key of a request's state is set if its connection was one too many."""
HAS_ARRIVED = "has_arrived"
"""This one is set once its whole body is here, so that reading it needs no timeout."""


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's own waits for ever for a request's headers, and keeps any amount of them."""

    def __init__(self, *args: Any, max_connections: int, **options: Any) -> None:
        super().__init__(*args, **options)
        if len(self.connections) >= max_connections:
            self.app_state = self.app_state | {OVER_LIMIT: True}
        self._awaits_headers = True
        self._header_bytes = 0
        self._has_moved_on = False
        """Whether the bytes that are being read have got further than headers."""
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        self._has_moved_on = False
        super().data_received(data)
        if self.transport.is_closing():
            return
        # The trailers of a chunked body are headers too.
        self._header_bytes = 0 if self._has_moved_on else self._header_bytes + len(data)
        is_answered = self.cycle and self.cycle.response_complete  # The rest is not wanted.
        if is_answered or (self._awaits_headers and not self._has_moved_on):
            self._time_headers()
        if self._header_bytes <= limits.MAX_HEADER_BYTES:
            return
        if self._awaits_headers:
            self.send_400_response(f"The headers are over {limits.MAX_HEADER_BYTES} bytes.")
        else:
            self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._has_moved_on = True
        super().on_body(body)

    def on_headers_complete(self) -> None:
        self._awaits_headers, self._has_moved_on = False, True
        self._stop_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._has_moved_on = True
        self._awaits_headers = self.scope["state"][HAS_ARRIVED] = True
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        log.info("malformed_request", reason=msg)
        super().send_400_response(msg)

    def _time_headers(self) -> None:
        if not self._header_timer:
            self._header_timer = self.loop.call_later(limits.HEADERS_S, self.transport.close)

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
