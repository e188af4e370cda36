"""Tells whose a request's key is, from the gateway's settings and from the keys in Redis."""

import asyncio
import math
import time

from ...broker.gateway.api_keys import PREFIX, ApiKey, StoredKeys, digest_of
from ...config import GatewaySettings
from ..errors import ApiError
from .callers import Caller

_TRUSTED_S = 1.0
"""A stored key is accepted only on what Redis has said within this time."""
_MIN_PAUSE_S = 0.2
"""Between two updates, however many requests come with keys that are not known."""


class Keyring:
    """Every key that the gateway accepts. Only a gateway that has `api_key` accepts stored ones.

    It keeps a copy of the stored keys, and asks Redis only for what has changed, never for one key.
    All the requests that wait for an update share it. Keys are looked up by their digests, so the
    time of a comparison tells nothing of a key.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._configured = {
            digest_of(key): _caller_of(ApiKey(digest_of(key), tenant)) if tenant else Caller()
            for tenant, key in settings.key_owners
        }
        self._accepts_stored = settings.api_key is not None
        self._stored = StoredKeys(settings.redis_url, settings.redis_retry_s)
        self._updating: asyncio.Task[None] | None = None
        self._tried_at = self._current_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self._configured)

    async def identify(self, authorization: str) -> Caller:
        """Raises BrokerUnavailable if only Redis could tell, since the key may be revoked."""
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() == "bearer" and (caller := await self._owner(key.strip())):
            return caller
        message = "the key is missing, wrong or revoked; send it as Authorization: Bearer KEY"
        raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})

    def close(self) -> None:
        self._stored.close()

    async def _owner(self, key: str) -> Caller | None:
        digest = digest_of(key)
        if digest in self._configured or not (self._accepts_stored and key.startswith(PREFIX)):
            return self._configured.get(digest)
        # A key that is not known may have been made just now.
        needed_at = time.monotonic() - (_TRUSTED_S if self._stored.find(digest) else 0)
        while self._current_at < needed_at:
            if not self._updating or self._updating.done():
                self._updating = asyncio.create_task(self._update())
            await asyncio.shield(self._updating)
        record = self._stored.find(digest)
        return _caller_of(record) if record else None

    async def _update(self) -> None:
        await asyncio.sleep(max(0, self._tried_at + _MIN_PAUSE_S - time.monotonic()))
        self._tried_at = time.monotonic()
        await asyncio.to_thread(self._stored.update)
        self._current_at = self._tried_at


def _caller_of(key: ApiKey) -> Caller:
    return Caller(key.tenant, key.queues, key.max_priority)
