"""The handler: one task is one request to the server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from typing import Any

import structlog

from ...base.engine import (
    SAMPLED,
    Failing,
    Metered,
    Remote,
    current_task,
    usage_so_far,
    wants_chunks,
)
from ...base.errors import StartError
from ...base.values.answers import json_failure
from ...config import QueueSettings
from ..remote.connections import TIMEOUT_SHARE
from ..remote.refusals import refused
from . import answers, counting
from .canary import Canary, may_be_of_server, names_salt
from .endpoint import Endpoint
from .llama_cpp import for_llama_cpp
from .own_server import OwnServer
from .requests import Request, RequestReader
from .server import Server
from .typed_events import add_message_event, add_response_event

log = structlog.get_logger()

_JOINERS = {"/responses": add_response_event, "/messages": add_message_event}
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
        command: object = None,
        device: str = "cpu",
    ) -> None:
        if not isinstance(allow_media_urls, bool):
            raise StartError("proxy's option allow_media_urls must be true or false")
        if command is not None and url is not None:
            raise StartError("proxy takes the option url or the option command, not both")
        self._own = None if command is None else OwnServer(command, device, settings, bool(queue))
        url = self._own.url if self._own else url
        self._reader = RequestReader(queue, model, allow_media_urls)
        self._server = Server(Endpoint(url, api_key_env), settings.max_output_bytes)
        self._timeout_s = TIMEOUT_SHARE * settings.batch_timeout_s
        self._canary = Canary(self._server, _CANARY_SHARE * self._timeout_s)
        self._saltless_paths: set[str] = set()
        """Where the server has shown that it does not know `cache_salt`, as OpenAI's does not."""
        if self._own:
            self._own.start()

    @asynccontextmanager
    async def connect(self, tell: Callable[[str], None]) -> AsyncIterator[None]:
        async with (
            self._own.serving() if self._own else nullcontext(),
            self._server.connect(self._own.noting(tell) if self._own else tell),
        ):
            yield

    async def __call__(self, inputs: list[Any]) -> AsyncGenerator[object]:
        tenant, estimate = current_task.get().tenant, counting.Estimate(inputs[0])
        value = counting.asking_for_counts(inputs[0]) if tenant else inputs[0]
        usage_so_far.set(estimate.usage)
        try:
            request = self._reader.read(value, tenant, wants_chunks.get())
        except ValueError as error:
            raise Failing.for_input(error) from None
        may_repeat = True
        while True:
            try:
                async with aclosing(self._steps(request)) as steps:
                    while True:
                        # Keep-alives and empty events are no step, so they do not extend the wait.
                        async with asyncio.timeout(self._timeout_s):
                            step = await anext(steps, None)
                        self._note_work(works=True)
                        if step is None:
                            return
                        if isinstance(step, tuple):
                            if value is not inputs[0] and counting.has_only_counts(step[1]):
                                continue  # The caller has not asked for this event.
                            estimate.add(step[1])
                        may_repeat = False
                        yield step
            except TimeoutError:
                reason = f"timed out: the server sent no answer for {self._timeout_s:g} s"
                failure = refused("failed", reason)
            except Failing as error:
                failure = error.failure
            failure = await self._canary.check(failure, request, current_task.get())
            refusal = failure.refusal
            if refusal and refusal.kind == "failed" and refusal.canary_passed is False:
                self._note_work(works=False)
            # The service may have come back, or the key been renewed, just before the canary.
            if not (may_repeat and may_be_of_server(failure)):
                raise Failing(failure)
            may_repeat = False

    def _note_work(self, works: bool) -> None:
        if self._own:
            self._own.note_work(works)

    async def _steps(self, request: Request) -> AsyncGenerator[object]:
        """Each chunk with its index, and last the list with the one output."""
        answer: Any = {}
        add_event = _JOINERS.get(request.path, answers.add_event)
        async with aclosing(self._post(request)) as parts:
            async for is_event, part in parts:
                if is_event:
                    add_event(answer, part)
                else:
                    answer = part
                if request.is_whole and is_event:
                    yield 0, part
                elif not request.is_whole and (text := answers.text_of(part)):
                    yield 0, text
        self._canary.succeeded(request)
        self.usage = [answers.usage_of(answer) | ({SAMPLED: 1} if request.is_sampled else {})]
        output: Any = answer if request.is_whole else answers.as_generated(answer)
        # This is no fault of the server's, and its tokens count, so it is not raised.
        failure = request.require_json and json_failure(output["text"], output["finish_reason"])
        yield [Failing(failure) if failure else output]

    async def _post(self, request: Request) -> AsyncGenerator[tuple[bool, dict[str, Any]]]:
        """A tenant's request goes with its salt, unless the server refuses that field."""
        if self._server.is_llama_cpp:
            request = for_llama_cpp(request)
        if request.salt and request.path not in self._saltless_paths:
            salted = request.salted(reuses_prompts=not self._server.is_llama_cpp)
            try:
                async with aclosing(self._server.post(salted)) as parts:
                    async for part in parts:
                        yield part
                return
            except Failing as error:
                if not (names_salt(error.failure) and await self._canary.refuses_salt(request)):
                    raise
            if request.path not in self._saltless_paths:
                self._saltless_paths.add(request.path)
                log.warning("cache_salt_refused", path=request.path)
        async with aclosing(self._server.post(request)) as parts:
            async for part in parts:
                yield part
