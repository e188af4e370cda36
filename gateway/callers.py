"""Who is calling. Every id and reply name of a tenant lies under a prefix that is its own.

A tenant's name has no slash, so no prefix begins another, and no name can reach out of one.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from ..config import GatewaySettings
from .access.record import current_request
from .errors import ApiError, shorten
from .priority import requested_priority

_NAMES = ("id", "reply_to")


class Caller(NamedTuple):
    """The owner of a request's key: a tenant, or the operator."""

    tenant: str | None = None
    """None for the operator, who sees every task under its full id."""
    priority: str | None = None
    """What a request to /v1 or /v2 asks for all its tasks."""

    @property
    def prefix(self) -> str:
        return f"@{self.tenant}/" if self.tenant else ""

    def confine(self, options: Mapping[str, object]) -> dict[str, object]:
        """The task options as Redis is to get them."""
        if self.priority:
            options = {**options, "priority": self.priority}
        if not self.tenant:
            if named := options.get("tenant"):
                current_request.get().tenant = shorten(str(named))
            return dict(options)
        if options.get("tenant") not in (None, "", self.tenant):
            message = f"this key acts only as the tenant {self.tenant!r}"
            raise ApiError(403, "wrong_tenant", message, "tenant")
        names = {key: f"{self.prefix}{options[key]}" for key in _NAMES if options.get(key)}
        return {**options, **names, "tenant": self.tenant}


class Keyring:
    """The gateway's keys, each with the caller whom it names. It is false if there are none."""

    def __init__(self, settings: GatewaySettings) -> None:
        # Looking up digests keeps the time of a comparison from telling anything of a key.
        self._callers = {_digest(key): Caller(name) for name, key in settings.key_owners}

    def __bool__(self) -> bool:
        return bool(self._callers)

    def identify(self, authorization: str) -> Caller:
        scheme, _, key = authorization.partition(" ")
        caller = self._callers.get(_digest(key.strip()))
        if caller is None or scheme.lower() != "bearer":
            message = "the key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        return caller


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller._replace(priority=requested_priority(request))


Calling = Annotated[Caller, Depends(_caller)]
