"""Who is calling, and what their key allows.

Every id and reply name of a tenant lies under a prefix that is its own. A tenant's name has no
slash, so no prefix begins another, and no name can reach out of one.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from ...base.options import PRIORITIES
from ..access.record import current_request
from ..errors import ApiError, shorten
from ..priority import note_priority, requested_priority

_NAMES = ("id", "reply_to")


class Caller(NamedTuple):
    """The owner of a request's key: a tenant, or the operator."""

    tenant: str | None = None
    """None for the operator, who sees every task under its full id."""
    queues: tuple[str, ...] | None = None
    """The only queues that the key reaches, or None for all."""
    max_priority: str = "high"
    priority: str | None = None
    """What a request to /v1 or /v2 asks for all its tasks."""

    @property
    def prefix(self) -> str:
        return f"@{self.tenant}/" if self.tenant else ""

    def reaches(self, queue: str) -> bool:
        return self.queues is None or queue in self.queues

    def confine(self, options: Mapping[str, object], priority: str = "normal") -> dict[str, object]:
        """The task options as Redis is to get them. `priority` holds if the request names none."""
        asked = str(self.priority or options.get("priority") or priority)
        priority = max(asked, self.max_priority, key=PRIORITIES.index)
        confined = {**options, **self._as_tenant(options), "priority": priority}
        note_priority(priority)
        return confined

    def _as_tenant(self, options: Mapping[str, object]) -> dict[str, str]:
        if not self.tenant:
            if named := options.get("tenant"):
                current_request.get().tenant = shorten(str(named))
            return {}
        if options.get("tenant") not in (None, "", self.tenant):
            message = f"this key acts only as the tenant {self.tenant!r}"
            raise ApiError(403, "wrong_tenant", message, "tenant")
        names = {key: f"{self.prefix}{options[key]}" for key in _NAMES if options.get(key)}
        return {**names, "tenant": self.tenant}


current_caller: ContextVar[Caller] = ContextVar("jitney_caller")
"""The guard sets it. `Queues` reads it, so that no route can forget the limits of a key."""


def caller_of(request: Request) -> Caller:
    caller, priority = current_caller.get(), requested_priority(request)
    return caller._replace(priority=priority) if priority else caller


async def _caller(request: Request) -> Caller:
    return caller_of(request)


CurrentCaller = Annotated[Caller, Depends(_caller)]
"""A route's parameter of this type gets the request's `Caller`. A POST calls `caller_of`."""
