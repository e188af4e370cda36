"""The built-in `webhook` handler: it posts each input, signed as Standard Webhooks specifies."""

import base64
import hashlib
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any

import aiohttp
import standardwebhooks

from ..base.engine import Failing, Remote, current_task
from ..base.errors import StartError
from ..base.records import Failure
from ..base.values import codec
from ..config import QueueSettings
from .remote import connections
from .remote.refusals import kind_of, refused, retry_after_s

_TIMEOUT_S = 30.0
_MIN_KEY_BYTES = 24
"""As Standard Webhooks specifies."""
_OF_A_TENANT = re.compile(rb"@[^/]+/")
"""How the gateway begins the id of each task of a tenant's key, and so of its chain's stages."""


class Webhook(Remote):
    """Posts one input at a time to the operator's URL. Only a 2xx answer ends its task well."""

    _session: aiohttp.ClientSession

    def __init__(
        self, queue: str, settings: QueueSettings, url: object = None, secret_env: object = None
    ) -> None:
        needed = "webhook needs the receiver's URL, as in --option url=https://example.com/hooks"
        self._url = connections.read_url(url, needed)
        self._signer = standardwebhooks.Webhook(_read_key(secret_env))
        timeout_s = min(_TIMEOUT_S, connections.TIMEOUT_SHARE * settings.batch_timeout_s)
        self._timeout = aiohttp.ClientTimeout(timeout_s, sock_connect=connections.CONNECT_S)

    @asynccontextmanager
    async def connect(self, tell: Callable[[str], None]) -> AsyncIterator[None]:
        """It never calls itself unavailable, since a receiver has no route to ask but the hook."""
        self._session = connections.new_session({}, keepalive_timeout=connections.KEEP_ALIVE_S)
        async with self._session:
            tell("")
            yield

    async def __call__(self, inputs: list[Any]) -> list[dict[str, int]]:
        # The gateway refuses such a task, but only once a worker has said what serves the queue.
        if _OF_A_TENANT.match(current_task.get().id):
            raise _invalid("a tenant's key reaches a webhook only through notify")
        try:
            body = codec.encode(inputs[0], "json")
        except codec.CodecError as error:
            raise _invalid(f"the input has no JSON form: {error}") from None
        headers = connections.task_headers() | self._sign(body)
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, allow_redirects=False, timeout=self._timeout
            ) as response:
                status, wait_s = response.status, retry_after_s(response.headers)
        except connections.LOST as error:  # Its own text may quote the URL.
            reason = f"the receiver did not answer: {type(error).__name__}"
            is_unreachable = isinstance(error, connections.NOT_SENT)
            raise Failing(refused("unavailable" if is_unreachable else "failed", reason)) from None
        if not 200 <= status < 300:
            # Whatever a receiver answers, it may be mended and then want the notice.
            kind, reason = kind_of(status) or "failed", f"the receiver answered {status}"
            raise Failing(refused(kind, reason, retry_after_s=wait_s))
        return [{"status": status}]

    def _sign(self, body: bytes) -> dict[str, str]:
        """The message's id is a digest of the task's, which may be any text."""
        name = (
            "msg_" + hashlib.sha256(current_task.get().id or secrets.token_bytes()).hexdigest()[:32]
        )
        now = datetime.now(UTC)
        return {
            "webhook-id": name,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(name, now, body),
        }


def _read_key(variable: object) -> bytes:
    """standardwebhooks would take a key of any length, and skip what is not base64 in it."""
    secret = connections.read_secret(variable, "webhook's option secret_env", "secret")
    digits = secret.removeprefix("whsec_").rstrip("=")
    advice = "make one with `openssl rand -base64 32`"
    if not re.fullmatch(r"[A-Za-z0-9+/]{2,}", digits) or len(digits) % 4 == 1:
        raise StartError(f"webhook's secret must be base64, perhaps after whsec_; {advice}")
    key = base64.b64decode(digits + "==")
    if len(key) < _MIN_KEY_BYTES:
        raise StartError(
            f"webhook's secret has {len(key)} bytes, and needs at least {_MIN_KEY_BYTES}; {advice}"
        )
    return key


def _invalid(message: str) -> Failing:
    return Failing(Failure("error", "invalid_input", message))
