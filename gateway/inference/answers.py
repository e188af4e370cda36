"""From a handler's outputs to OpenAI's answers. An output of another kind is an error."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ...client import AsyncTask
from ..errors import ApiError
from .logprobs import Logprobs
from .shapes import ChatRequest, CompletionRequest

Json = dict[str, Any]


class Part(NamedTuple):
    """What a task's chunk or its output adds to an answer."""

    text: str = ""
    reasoning: str = ""
    logprobs: Sequence[object] = ()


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
            reason, part = self.finish_reason(output), self.read_part(output)
            message = {
                "role": "assistant",
                "content": part.text,
                "refusal": None,
                **_reasoning(part),
            }
            content: Json = {"message": message} if self._chat else {"text": part.text}
            choices.append(self._choice(index, content, output.get("logprobs"), reason))
        return self._envelope("chat.completion", choices) | {"usage": _usage(tasks)}

    def read_part(self, value: object) -> Part:
        """Read a task's chunk, or its output."""
        match value:
            case str(text):
                return Part(text)
            case {"text": str(text), **others}:
                reasoning, logprobs = others.get("reasoning"), others.get("logprobs")
                return Part(
                    text,
                    reasoning if isinstance(reasoning, str) else "",
                    logprobs if isinstance(logprobs, list) else (),
                )
        raise wrong_kind(self._model, "completions")

    def piece(self, index: int, part: Part, finish_reason: str | None = None) -> Json:
        delta = {"content": part.text} if part.text else {}
        if not self._role_told:
            self._role_told, delta = True, {"role": "assistant", "content": part.text}
        content: Json = {"delta": delta | _reasoning(part)} if self._chat else {"text": part.text}
        choice = self._choice(index, content, part.logprobs or None, finish_reason)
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


def _reasoning(part: Part) -> dict[str, str]:
    """Some clients read vLLM's name for it, and others DeepSeek's."""
    names = ("reasoning", "reasoning_content") if part.reasoning else ()
    return dict.fromkeys(names, part.reasoning)


def _usage(tasks: Sequence[AsyncTask]) -> Json:
    prompt, output = usage_total(tasks, "prompt_tokens"), usage_total(tasks, "output_tokens")
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": usage_total(tasks, "cached_tokens")},
        "completion_tokens_details": {"reasoning_tokens": usage_total(tasks, "reasoning_tokens")},
    }


def usage_total(tasks: Sequence[AsyncTask], name: str) -> int:
    return sum(task.details.get("usage", {}).get(name, 0) for task in tasks)


def wrong_kind(model: str, wanted: str) -> ApiError:
    message = f"the handler of the queue {model!r} does not return {wanted}"
    return ApiError(400, "wrong_model", message, "model")
