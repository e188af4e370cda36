"""The priority that a request to /v1 or /v2 asks for, and the one that any answer tells of."""

from fastapi import Request

from .access.record import current_request
from .errors import ApiError, shorten
from .headers import header

_HEADER = "X-Jitney-Priority"


def tier_priority(service_tier: object) -> str | None:
    """What OpenAI's `service_tier` asks for."""
    return "low" if service_tier == "flex" else "high" if service_tier == "priority" else None


def note_priority(priority: str) -> None:
    """Have the answer tell what the request's tasks have got, which a key may have lowered."""
    current_request.get().answer_headers[_HEADER] = priority


def requested_priority(request: Request) -> str | None:
    """The header's, or else the one that was noted when the body was parsed."""
    if not request.scope["path"].startswith(("/v1/", "/v2/")):
        return None
    if not (named := header(request.scope, b"x-jitney-priority")):
        return request.scope.get("tier_priority")
    if named.lower() not in ("high", "normal", "low"):
        message = f"{_HEADER} must be high, normal or low, not {shorten(named)!r}"
        raise ApiError(400, "invalid_request", message, _HEADER)
    return named.lower()
