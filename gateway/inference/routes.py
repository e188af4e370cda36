"""OpenAI's routes, where a model is a queue. No task or result outlives its request."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Response

from ...base.errors import ModelVersionChanged
from ...base.versions import OneVersion
from ...client.streaming import START
from ..errors import ApiError
from ..http.responses import json_response
from ..http.routing import UploadRoute, takes
from ..http.uploads import Upload
from ..outputs import chunks_of, drop_output, result_fields
from ..queues import KnownQueues
from .openai.answers import Completion, Json, Part, Told
from .openai.embeddings import EmbeddingRequest, embedding_list, naming_long_input
from .openai.responses_answer import ResponseAnswer
from .openai.responses_request import ResponseRequest
from .openai.shapes import ChatRequest, CompletionRequest
from .passing import pass_on
from .reruns import lifespan, send_again
from .streams import ChatEvents, ResponseEvents
from .submission import Submission

router = APIRouter(prefix="/v1", tags=["OpenAI"], route_class=UploadRoute, lifespan=lifespan)

_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


@router.get("/models")
async def list_models(queues: KnownQueues) -> Response:
    """List the queues that a worker has served."""
    return json_response({"object": "list", "data": list(map(_model, await queues.names()))})


@router.get("/models/{model}")
async def retrieve_model(model: str, queues: KnownQueues) -> Response:
    """Tell whether a worker has served a queue."""
    await queues.get(unquote(model), "model")
    return json_response(_model(unquote(model)))


@router.post("/embeddings", dependencies=takes(EmbeddingRequest))
async def embeddings(request: Upload) -> Response:
    """Embed texts. Each is a task of its own. A proxy's queue takes any body, as one task."""
    fields, submission = await request.fields(), Submission(request)
    if await submission.is_for_proxy(fields):
        return await pass_on("/embeddings", fields, submission, ChatEvents())
    body = EmbeddingRequest.read(fields)
    await submission.submit(body.for_handler(await submission.queues.built_in(body.model)))
    with naming_long_input(submission.tasks):
        return await submission.answer(partial(embedding_list, body))


@router.post("/completions", responses=_TEXT, dependencies=takes(CompletionRequest))
async def completions(request: Upload) -> Response:
    """Continue prompts. Each is a task of its own. A proxy's queue takes any body, as one task."""
    fields, submission = await request.fields(), Submission(request)
    if await submission.is_for_proxy(fields):
        return await pass_on("/completions", fields, submission, ChatEvents())
    return await _complete(CompletionRequest.read(fields), submission)


@router.post("/chat/completions", responses=_TEXT, dependencies=takes(ChatRequest))
async def chat_completions(request: Upload) -> Response:
    """Answer a conversation. A proxy's queue takes any body."""
    fields, submission = await request.fields(), Submission(request)
    if await submission.is_for_proxy(fields):
        return await pass_on("/chat/completions", fields, submission, ChatEvents())
    return await _complete(ChatRequest.read(fields), submission)


@router.post("/responses", responses=_TEXT, dependencies=takes(ResponseRequest))
async def responses(request: Upload) -> Response:
    """Answer a conversation, and store nothing of it. A proxy's server gets the body as it is."""
    fields, submission = await request.fields(), Submission(request)
    if await submission.is_for_proxy(fields):
        return await pass_on("/responses", fields, submission, ResponseEvents())
    body = ResponseRequest.read(fields)
    chat = body.for_handler(await submission.queues.built_in(body.model))
    answer, completion = ResponseAnswer(body), Completion(chat)
    del body  # It must not stay in memory while its task waits.
    await submission.submit(chat, chat.stream)
    if chat.stream:
        events = answer.events(_pieces(completion, submission, usage=True))
        if stream := await submission.stream(events, ResponseEvents()):
            return stream
    return await submission.answer(lambda *results: answer.whole(completion.whole(*results)))


@router.api_route(
    "/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
async def stored_response() -> Response:
    message = "no response is stored, so the only route under /v1/responses is POST /v1/responses"
    raise ApiError(404, "not_found", message)


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "jitney"}


async def _complete(body: CompletionRequest | ChatRequest, submission: Submission) -> Response:
    await submission.submit(
        body.for_handler(await submission.queues.built_in(body.model)), body.stream
    )
    answer = Completion(body)
    if body.stream:
        pieces = _pieces(answer, submission, body.stream_options.include_usage)
        if stream := await submission.stream(pieces, ChatEvents()):
            return stream
    return await submission.answer(answer.whole)


async def _pieces(
    answer: Completion, submission: Submission, usage: bool
) -> AsyncGenerator[Json, None]:
    version = OneVersion()
    for index, task in enumerate(submission.tasks):
        told = Told()
        async with aclosing(chunks_of(task, START)) as chunks:
            async for chunk, _ in chunks:
                part = answer.read_part(chunk)
                yield answer.piece(index, part)
                told.add(part)
        whole = await task.result()
        drop_output(task)
        try:
            version.check(result_fields(task))
        except ModelVersionChanged as error:  # What has been sent cannot be run again.
            raise send_again(error) from None
        reason = answer.finish_reason(whole)
        if any(rest := told.rest_of(answer.read_part(whole))):
            yield answer.piece(index, rest)
        yield answer.piece(index, Part(), reason)
    if usage:
        yield answer.usage_piece(submission.tasks)
