"""The handler: one task is one request to the server."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import Any

from msgspec.structs import replace

from ...base.engine import Failing, Metered, Remote, current_task, wants_chunks
from ...base.errors import StartError
from ...base.records import Failure
from ...config import QueueSettings
from ..remote.connections import TIMEOUT_SHARE
from ..remote.refusals import refused
from . import answers
from .endpoint import Endpoint
from .requests import Request, RequestReader
from .server import Server

_UNKNOWN_FIELD = ("http_400", "http_422")
_CANARY_SHARE = 0.1
"""A canary may take this share of a request's time, so that both fit in batch_timeout_s."""


class Proxy(Remote, Metered):
    """Sends each task to an OpenAI-compatible server. It is called with one input at a time."""

    def __init__(
        self,
        queue: str,
        settings: QueueSettings,
        url: object = None,
        model: str | None = None,
        api_key_env: object = None,
        allow_media_urls: object = False,
    ) -> None:
        if not isinstance(allow_media_urls, bool):
            raise StartError("proxy's option allow_media_urls must be true or false")
        self._reader = RequestReader(queue, model, allow_media_urls)
        self._server = Server(Endpoint(url, api_key_env), settings.max_output_bytes)
        self._timeout_s = TIMEOUT_SHARE * settings.batch_timeout_s
        self._saltless_paths: set[str] = set()
        """Where the server has shown that it does not know `cache_salt`, as OpenAI's does not."""

    def connect(self, tell: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        return self._server.connect(tell)

    async def __call__(self, inputs: list[Any]) -> AsyncGenerator[object]:
        try:
            request = self._reader.read(inputs[0], current_task.get().tenant, wants_chunks.get())
        except ValueError as error:
            raise Failing.for_input(error) from None
        try:
            async with aclosing(self._steps(request)) as steps:
                while True:
                    # Keep-alives and empty events are no step, so they do not extend the wait.
                    async with asyncio.timeout(self._timeout_s):
                        step = await anext(steps, None)
                    if step is None:
                        return
                    yield step
        except TimeoutError:
            reason = f"timed out: the server sent no answer for {self._timeout_s:g} s"
            failure = refused("failed", reason).failure
        except Failing as error:
            failure = error.failure
        raise Failing(await self._with_canary(failure, request))

    async def _steps(self, request: Request) -> AsyncGenerator[object]:
        """Each chunk with its index, and last the list with the one output."""
        answer: Any = {}
        async with aclosing(self._post(request)) as parts:
            async for is_event, part in parts:
                if is_event:
                    answers.add_event(answer, part)
                else:
                    answer = part
                if request.is_whole and is_event:
                    yield 0, part
                elif not request.is_whole and (text := answers.text_of(part)):
                    yield 0, text
        self.usage = [answers.usage_of(answer)]
        yield [answer if request.is_whole else answers.as_generated(answer)]

    async def _with_canary(self, failure: Failure, request: Request) -> Failure:
        """If the worker is in doubt about a refusal, find out whether the server takes anything."""
        if not (failure.retry and failure.refusal and current_task.get().wants_canary):
            return failure
        passed = False
        with suppress(Failing, TimeoutError):
            async with asyncio.timeout(self._timeout_s * _CANARY_SHARE):
                passed = bool([part async for part in self._server.post(request.canary())])
        return replace(failure, refusal=replace(failure.refusal, canary_passed=passed))

    async def _post(self, request: Request) -> AsyncGenerator[tuple[bool, dict[str, Any]]]:
        """A tenant's request goes with its salt, unless the server refuses that field.

        The refusal is believed only once the same request has passed without the salt. Otherwise a
        tenant could switch salts off for all, with a bad request that the server quotes back.
        """
        if request.salt and request.path not in self._saltless_paths:
            try:
                async with aclosing(self._server.post(request.salted())) as parts:
                    async for part in parts:
                        yield part
                return
            except Failing as error:
                failure = error.failure
                if failure.code not in _UNKNOWN_FIELD or "cache_salt" not in failure.error:
                    raise
        async with aclosing(self._server.post(request)) as parts:
            async for part in parts:
                yield part
        if request.salt:
            self._saltless_paths.add(request.path)
