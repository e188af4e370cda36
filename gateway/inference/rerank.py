"""Cohere's routes for reranking, where a model is a queue and a request is one task."""

import math
import secrets
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from ...client import AsyncTask
from ..errors import ApiError, shorten
from ..http.routing import UploadRoute, takes
from ..http.shapes import Shape
from ..http.uploads import Upload
from .openai.answers import Json, usage_total, wrong_kind
from .openai.embeddings import not_finite
from .openai.shapes import PassedRequest
from .submission import Submission

_MAX_RANK_FIELDS = 100
_PASSED_ON = {"query", "top_n", "return_documents", "max_tokens_per_doc", "max_chunks_per_doc"}


class RerankRequest(Shape):
    """A request to order documents by how well they answer a query."""

    model: str = "rerank"
    """A queue."""
    query: str
    documents: list[str | dict[str, Any]] = Field(fail_fast=True)
    """Texts, or objects."""
    rank_fields: list[str] = Field(default=["text"], min_length=1, max_length=_MAX_RANK_FIELDS)
    """The fields of an object that the model reads, in this order."""
    top_n: int | None = Field(default=None, ge=1, lt=2**31)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(default=None, ge=1, lt=2**31)
    max_chunks_per_doc: int | None = Field(default=None, ge=1, lt=2**31)
    """A chunk is as much of a document as fits the model beside the query."""
    priority: int = Field(default=0, ge=0)
    """0 is the priority normal, and any higher number is low."""

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return value is None or name == "service_tier"

    def passed(self, built_in: str) -> PassedRequest:
        """`built_in` is the built-in handler that serves the queue, if one does."""
        if built_in in ("embed", "generate"):
            raise wrong_kind(self.model, f"rankings, since it is {built_in}")
        given = self.model_dump(include=_PASSED_ON, exclude_defaults=True)
        given["documents"] = [self._text(index) for index in range(len(self.documents))]
        if built_in == "rerank":
            given["normalize"] = True
            # Objects travel with the task, so that the gateway holds no body while it waits.
            if self.return_documents and any(isinstance(one, dict) for one in self.documents):
                given["return_documents"] = False
                given["keep"] = [
                    {"text": one} if isinstance(one, str) else one for one in self.documents
                ]
        return PassedRequest(model=self.model, input=given)

    def _text(self, index: int) -> str:
        if isinstance(document := self.documents[index], str):
            return document
        names = [name for name in dict.fromkeys(self.rank_fields) if document.get(name) is not None]
        if not names:
            message = (
                f"documents[{index}] has none of the fields {shorten(str(self.rank_fields))}; "
                "name the fields to read in rank_fields"
            )
        elif odd := [name for name in names if not isinstance(document[name], str)]:
            message = f"the field {shorten(odd[0])!r} of documents[{index}] must be a text"
        else:
            return "\n".join(document[name] for name in names)
        raise ApiError(400, "invalid_request", message, f"documents.{index}")


router = APIRouter(tags=["Cohere"], route_class=UploadRoute, dependencies=takes(RerankRequest))


@router.post("/v1/rerank", name="rerank_v1")
@router.post("/v2/rerank")
async def rerank(request: Upload) -> Response:
    """Score documents against a query, and list them best first."""
    asked = RerankRequest.read(fields := await request.fields())
    if fields.get("priority"):  # It stands in for OpenAI's `service_tier`.
        request.scope["tier_priority"] = "low"
    submission = Submission(request)
    body = asked.passed(await submission.queues.built_in(asked.model))
    del asked  # Its documents must not stay in memory while the task waits.
    await submission.submit(body)
    return await submission.answer(partial(_ranking, body.model))


def _ranking(model: str, tasks: Sequence[AsyncTask], outputs: Iterable[Any]) -> Json:
    (ranked,) = outputs
    if not isinstance(ranked, list):
        raise wrong_kind(model, "rankings")
    return {
        "id": secrets.token_hex(16),
        "results": [_result(model, one) for one in ranked],
        "meta": {"tokens": {"input_tokens": usage_total(tasks, "prompt_tokens")}},
    }


def _result(model: str, ranked: object) -> Json:
    match ranked:
        case {"index": int(index), "score": float(score) | int(score), **rest}:
            if not math.isfinite(score):
                raise not_finite(f"the score of documents[{index}]")
            document = {"text": rest["text"]} if "text" in rest else rest.get("keep")
            result = {"index": index, "relevance_score": score}
            return result | ({} if document is None else {"document": document})
    raise wrong_kind(model, "rankings")
