"""Finds the queue that a request names, and keeps a client for it."""

import asyncio
import math
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Request

from ..broker.admin.discovery import QueueFinder
from ..broker.redis.errors import OlderLayout
from ..client import AsyncQueue
from ..client.core.session import Session
from ..config import GatewaySettings, check_name
from ..config.built_ins import traits_of
from .access.record import current_request
from .auth.callers import Caller, current_caller
from .errors import ApiError, shorten
from .holds import HoldWatch

_TOO_LONG = 210
"""A longer name is cut to this length, which is still invalid but is cheap to put in a message."""
_RESCAN_S = 30.0
_RECHECK_S = 1.0
_LINGER_S = 5.0
"""How long an unserved queue's client is kept, so that requests can share its connections."""


class Queues:
    """The gateway's clients, one for each queue.

    A queue is *served* if it has ever had a worker. Only such a queue counts as a model, and only
    its client is kept for good. Any other queue that exists in Redis can still take tasks.

    Every route gets its queues here. So this is where a key is refused a queue that it may not use.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._finder = QueueFinder(settings.redis_url, settings.redis_retry_s)
        self._clients: dict[str, AsyncQueue] = {}
        self._unserved = weakref.WeakValueDictionary[str, AsyncQueue]()
        self._blocking = weakref.WeakKeyDictionary[AsyncQueue, Session]()
        self._built_ins: dict[str, tuple[str, float]] = {}
        """Each served queue's built-in handler, and when to ask Redis again."""
        self._hold_watches: dict[str, HoldWatch] = {}
        self._scanning = asyncio.Lock()
        self._scanned: list[str] = []
        self._scanned_at = -math.inf

    async def get(self, name: str, kind: str = "queue") -> AsyncQueue:
        """The queue's client, if the caller's key reaches it. `kind` is `queue` or `model`.

        Errors call the queue by that word. A model must also be served, and be no webhook.
        """
        client = await self._client(name, kind)
        if kind == "model" and await self._built_in_of(name) == "webhook":
            raise ApiError(404, "model_not_found", f"the queue {name!r} is a webhook", kind)
        return client

    async def get_for(self, caller: Caller, name: str) -> AsyncQueue:
        """The client for a route under /queues. Unlike `get`, it keeps tenants from webhooks."""
        client = await self.get(name)
        await self._keep_from_webhook(caller, name, "queue")
        return client

    async def check_destinations(
        self, caller: Caller, then: Sequence[str], notify: str | None
    ) -> None:
        """Raise ApiError unless the caller may use the queues in `then` and `notify`."""
        named = [("then", name) for name in then] + ([("notify", notify)] if notify else [])
        for field, name in named:
            _check_reach(name, field)
            if name not in self._clients and name not in self._built_ins:
                _check_name(name, "queue", field)
                if not await asyncio.to_thread(self._finder.was_served, name):
                    raise _never_served(name, "queue", field)
                self._built_ins[name] = "", -math.inf
            if field == "then":
                await self._keep_from_webhook(caller, name, field)

    async def is_proxy(self, name: str) -> bool:
        return await self.built_in(name) == "proxy"

    async def built_in(self, name: str) -> str:
        """The model's built-in handler, or "" for a user's own handler or an unknown name."""
        try:
            await self.get(name, "model")
        except ApiError:
            return ""
        return await self._built_in_of(name)

    async def hold_watch(self, name: str) -> HoldWatch | None:
        """The queue's `HoldWatch`, or None unless a remote server does the queue's work."""
        if name not in self._clients or not traits_of(await self._built_in_of(name)).remote:
            return None
        if name not in self._hold_watches:
            self._hold_watches[name] = HoldWatch(name, self._finder)
        return self._hold_watches[name]

    async def names(self) -> list[str]:
        """The names of the models. Queues that have yet to be migrated are left out."""
        models = []
        for name in await self.served():
            with suppress(OlderLayout):
                if await self._built_in_of(name) != "webhook":
                    models.append(name)
        return models

    async def served(self) -> list[str]:
        """The caller's queues that have had a worker. A scan is costly, so requests share one."""
        async with self._scanning:
            if time.monotonic() - self._scanned_at > _RESCAN_S:
                self._scanned = await asyncio.to_thread(self._finder.find_served)
                self._scanned_at = time.monotonic()
        return sorted(filter(current_caller.get().reaches, {*self._scanned, *self._clients}))

    def blocking(self, client: AsyncQueue) -> Session:
        """A blocking session on the same queue, for a thread that reads or writes a whole file."""
        if client not in self._blocking:
            self._blocking[client] = Session(client.session.keys.queue, self._settings)
        return self._blocking[client]

    async def aclose(self) -> None:
        self._finder.close()
        for session in self._blocking.values():
            session.close()
        clients = *self._clients.values(), *self._unserved.values()
        await asyncio.gather(*(client.close() for client in clients))

    async def _client(self, name: str, kind: str) -> AsyncQueue:
        request = current_request.get()
        request.queue, request.is_served = shorten(name, _TOO_LONG), name in self._clients
        _check_reach(name, kind)
        if client := self._clients.get(name):
            return client
        _check_name(name, kind, kind)
        served = request.is_served = await asyncio.to_thread(self._finder.was_served, name)
        if not (served or (kind == "queue" and await asyncio.to_thread(self._finder.exists, name))):
            raise _never_served(name, kind, kind)
        client = self._clients.get(name) or self._unserved.get(name)
        if client is None:
            client = AsyncQueue(name, self._settings)
            asyncio.get_running_loop().call_later(_LINGER_S, id, client)  # The timer holds it.
        (self._clients if served else self._unserved)[name] = client
        return client

    async def _keep_from_webhook(self, caller: Caller, name: str, field: str) -> None:
        """Refuse a tenant direct use of a webhook queue, which would sign a forged notice."""
        is_served = name in self._clients or name in self._built_ins
        if caller.tenant and is_served and await self._built_in_of(name) == "webhook":
            message = f"a tenant's key reaches the webhook queue {name!r} only through notify"
            raise ApiError(403, "notify_only", message, field)

    async def _built_in_of(self, name: str) -> str:
        handler, ask_at = self._built_ins.get(name, ("", -math.inf))
        if (now := time.monotonic()) >= ask_at:
            if ask_at > -math.inf:  # Other requests go by the last answer meanwhile.
                self._built_ins[name] = handler, now + _RECHECK_S
            handler = await asyncio.to_thread(self._finder.built_in, name)
            self._built_ins[name] = handler, now + _RECHECK_S
        return handler


def _check_reach(name: str, field: str) -> None:
    """Raise ApiError if the caller's key may not use the queue.

    The error is the same whether or not the queue exists, so it reveals no other tenant's queue.
    """
    if not current_caller.get().reaches(name):
        message = f"this key does not reach the queue {shorten(name)!r}"
        raise ApiError(403, "wrong_queue", message, field)


def _check_name(name: str, kind: str, field: str) -> None:
    try:
        check_name(shorten(name, _TOO_LONG), f"the name of a {kind}")
    except ValueError as error:
        raise ApiError(404, f"{kind}_not_found", str(error), field) from None


def _never_served(name: str, kind: str, field: str) -> ApiError:
    message = f"no worker has served a queue named {name!r}; start one first"
    return ApiError(404, f"{kind}_not_found", message, field)


def queues_of(request: Request) -> Queues:
    queues: Queues = request.app.state.queues
    return queues


async def _queues(request: Request) -> Queues:
    return queues_of(request)


KnownQueues = Annotated[Queues, Depends(_queues)]
"""A route's parameter of this type gets the gateway's `Queues`. A POST calls `queues_of`."""
