"""From a handler's outputs to OpenAI's answers. An output of another kind is an error."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ...client import AsyncTask
from ..errors import ApiError
from .logprobs import Logprobs
from .shapes import ChatRequest, CompletionRequest

Json = dict[str, Any]


class Completion:
    """The answer to one request for text, whole or in pieces."""

    def __init__(self, request: CompletionRequest | ChatRequest) -> None:
        self._chat = isinstance(request, ChatRequest)
        self._model = request.model
        self._id = ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12)
        self._created = int(time.time())
        self._usage_follows = request.stream_options.include_usage
        self._role_told = False
        self._wants_logprobs = request.top_count() is not None
        self._logprobs = defaultdict[int, Logprobs](lambda: Logprobs(self._chat))

    def whole(self, tasks: Sequence[AsyncTask], outputs: Iterable[Any]) -> Json:
        choices = []
        for index, output in enumerate(outputs):
            reason, text = self.finish_reason(output), output["text"]
            message = {"message": {"role": "assistant", "content": text, "refusal": None}}
            content: Json = message if self._chat else {"text": text}
            choices.append(self._choice(index, content, output.get("logprobs"), reason))
        return self._envelope("chat.completion", choices) | {"usage": _usage(tasks)}

    def read_chunk(self, chunk: object) -> tuple[str, list[object]]:
        """The text and the logprobs of a task's chunk, or of its output."""
        match chunk:
            case {"text": str(text), "logprobs": list(logprobs)}:
                return text, logprobs
            case {"text": str(text)} | str(text):
                return text, []
        raise wrong_kind(self._model, "completions")

    def piece(
        self, index: int, text: str, logprobs: list[object], finish_reason: str | None = None
    ) -> Json:
        delta = {"content": text} if text else {}
        if not self._role_told:
            self._role_told, delta = True, {"role": "assistant", "content": text}
        content: Json = {"delta": delta} if self._chat else {"text": text}
        choice = self._choice(index, content, logprobs or None, finish_reason)
        piece = self._envelope("chat.completion.chunk", [choice])
        return piece | {"usage": None} if self._usage_follows else piece

    def usage_piece(self, tasks: Sequence[AsyncTask]) -> Json:
        return self._envelope("chat.completion.chunk", []) | {"usage": _usage(tasks)}

    def finish_reason(self, output: object) -> str:
        match output:
            case {"text": str(), "finish_reason": str(reason)}:
                return reason
        raise wrong_kind(self._model, "completions")

    def _choice(self, index: int, content: Json, logprobs: object, reason: str | None) -> Json:
        shaped = None
        if self._wants_logprobs and logprobs is not None:
            try:
                shaped = self._logprobs[index].shape(logprobs)
            except msgspec.ValidationError:
                raise wrong_kind(self._model, "logprobs") from None
        return {"index": index, **content, "logprobs": shaped, "finish_reason": reason}

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": chat_kind if self._chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


def _usage(tasks: Sequence[AsyncTask]) -> Json:
    prompt, output = usage_total(tasks, "prompt_tokens"), usage_total(tasks, "output_tokens")
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": usage_total(tasks, "cached_tokens")},
    }


def usage_total(tasks: Sequence[AsyncTask], name: str) -> int:
    return sum(task.details.get("usage", {}).get(name, 0) for task in tasks)


def wrong_kind(model: str, wanted: str) -> ApiError:
    message = f"the handler of the queue {model!r} does not return {wanted}"
    return ApiError(400, "wrong_model", message, "model")
