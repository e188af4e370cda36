"""From the results of a batch's job to the lines of its output file and its error file.

The lines are made anew for each reader, and are the same each time.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import msgspec
from fastapi.exceptions import RequestValidationError

from ...base.errors import JitneyError, TaskCancelled, TaskNotFound
from ...base.values import codec
from ...base.values.json_lines import on_one_line
from ...broker.jobs import JobInfo
from ...client import AsyncTask
from ...client.core.session import Session
from ...client.core.tracked import TrackedTask
from ...client.jobs.reading import JobResults, RowResult
from ..errors import ApiError, explain
from ..inference.openai.answers import Completion, Json
from ..inference.openai.embeddings import EmbeddingRequest, embedding_list, naming_long_input
from ..inference.openai.responses_answer import ResponseAnswer
from ..inference.openai.responses_request import ResponseRequest
from ..outputs import output
from .inputs import Kept
from .shapes import Endpoint

_KEPT = msgspec.json.Decoder(Kept)
_EXPIRED: Json = {
    "code": "batch_expired",
    "message": "the request had not ended when the batch's completion_window did",
}


class ResultLine(NamedTuple):
    """How one request has ended."""

    kind: Literal["output", "error"]
    """The file that it belongs in."""
    text: bytes
    usage: object = None
    """The answer's own. A proxy's server may have put anything there."""


class ResultLines:
    """One pass over the requests of a job that has ended, in order. Iterating blocks."""

    def __init__(
        self, session: Session, job: JobInfo, endpoint: Endpoint, has_expired: bool
    ) -> None:
        self._session, self._job, self._endpoint = session, job, endpoint
        self._has_expired = has_expired

    def __iter__(self) -> Iterator[ResultLine]:
        job_id = self._job.status["id"]
        pages = JobResults(self._session, job_id, wait=False, with_kept=True, patient=False)
        rows, seen = chain.from_iterable(pages), 0
        while (first := next(rows, None)) and first.kept:
            kept = _KEPT.decode(first.kept)
            own = [first, *islice(rows, kept.rows - 1)]
            seen += len(own)
            yield self._line(kept, own)
        if seen < self._job.status["total"]:
            raise TaskNotFound("the batch's files were deleted while they were being read")

    def _line(self, kept: Kept, rows: list[RowResult]) -> ResultLine:
        name = f"{self._job.status['id']}{rows[0].row:x}"

        def text(status: int, body: object, error: Json | None = None) -> bytes:
            response = {"status_code": status, "request_id": f"req_{name}", "body": body}
            fields: Json = {"id": f"batch_req_{name}", "custom_id": kept.custom_id}
            fields |= {"response": response if status else None, "error": error}
            return on_one_line(codec.encode(fields, "json")) + b"\n"

        try:
            answer = self._answer(kept, rows, name)
            usage = answer.get("usage") if isinstance(answer, dict) else None
            return ResultLine("output", text(200, answer), usage)
        except TaskCancelled as error:
            cancelled = {"code": "batch_cancelled", "message": str(error)}
            return ResultLine("error", text(0, None, _EXPIRED if self._has_expired else cancelled))
        except codec.CodecError as error:
            fault = ApiError(502, "invalid_output", f"the output has no JSON form: {error}")
        except (JitneyError, ApiError, RequestValidationError) as error:
            fault = explain(error)
        told = {"code": fault.code, "message": fault.detail or "the model's server has refused it"}
        return ResultLine("error", text(fault.status_code, msgspec.Raw(fault.body()), told))

    def _answer(self, kept: Kept, rows: list[RowResult], name: str) -> Any:
        if kept.refusal:
            raise ApiError(*kept.refusal)
        if len(rows) < kept.rows:
            raise TaskCancelled("the batch was cancelled while its file was being read")
        tasks = [self._as_task(row) for row in rows]
        with naming_long_input(tasks):
            outputs, body = [*map(output, tasks)], kept.body(self._endpoint)
        if body is None:
            return outputs[0]
        if isinstance(body, EmbeddingRequest):
            return embedding_list(body, tasks, outputs)
        if isinstance(body, ResponseRequest):
            chat = Completion(body.for_handler("")).whole(tasks, outputs)
            return ResponseAnswer(body, name, int(self._job.created_at)).whole(chat)
        answer = Completion(body).whole(tasks, outputs)
        kind = answer["id"].partition("-")[0]
        return answer | {"id": f"{kind}-{name}", "created": int(self._job.created_at)}

    def _as_task(self, row: RowResult) -> AsyncTask:
        """A row as a task that has ended, for its `details` and its output."""
        tracked = TrackedTask(b"")
        tracked.result = row.fields, row.output
        return AsyncTask(self._session, tracked)
