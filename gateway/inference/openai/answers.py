"""From a handler's outputs to OpenAI's answers. An output of another kind is an error."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ....client import AsyncTask
from ...errors import ApiError
from .logprobs import Logprobs
from .shapes import ChatRequest, CompletionRequest
from .tools import Call, read_calls

Json = dict[str, Any]


class Part(NamedTuple):
    """What a task's chunk or its output adds to an answer."""

    text: str = ""
    reasoning: str = ""
    logprobs: Sequence[object] = ()
    tool_calls: Sequence[Call] = ()


class Told:
    """How much of a task's output its chunks have carried."""

    def __init__(self) -> None:
        self._text = self._reasoning = self._logprobs = 0
        self._arguments: dict[int, int] = {}

    def add(self, part: Part) -> None:
        self._text += len(part.text)
        self._reasoning += len(part.reasoning)
        self._logprobs += len(part.logprobs)
        for call in part.tool_calls:
            before = self._arguments.get(call.index, 0)
            self._arguments[call.index] = before + len(call.function.arguments)

    def rest_of(self, whole: Part) -> Part:
        """A user's handler need not stream, and the tokens of a stop string are in no chunk."""
        calls = [
            call.after(self._arguments[call.index]) if call.index in self._arguments else call
            for call in whole.tool_calls
        ]
        return Part(
            whole.text[self._text :],
            whole.reasoning[self._reasoning :],
            whole.logprobs[self._logprobs :],
            [call for call in calls if call.id or call.function.arguments],
        )


class Completion:
    """The answer to one request for text, whole or in pieces."""

    def __init__(self, request: CompletionRequest | ChatRequest) -> None:
        self._chat = isinstance(request, ChatRequest)
        self._model = request.model
        self._id = ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12)
        self._created = int(time.time())
        self._usage_follows = request.stream_options.include_usage
        self._n = request.n
        self._role_told: set[int] = set()
        self._wants_logprobs = request.top_count() is not None
        self._logprobs = defaultdict[int, Logprobs](lambda: Logprobs(self._chat))

    def whole(self, tasks: Sequence[AsyncTask], outputs: Iterable[Any]) -> Json:
        choices = []
        for index, output in enumerate(outputs):
            reason, part = self.finish_reason(output), self.read_part(output)
            message: Json = {
                "role": "assistant",
                "content": part.text,
                "refusal": None,
                **_reasoning(part),
            }
            if part.tool_calls:
                calls = [call.whole() for call in part.tool_calls]
                message |= {"content": part.text or None, "tool_calls": calls}
            content: Json = {"message": message} if self._chat else {"text": part.text}
            choices.append(self._choice(index, content, output.get("logprobs"), reason))
        return self._envelope("chat.completion", choices) | {"usage": _usage(tasks, self._n)}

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
                    self._calls(others.get("tool_calls")),
                )
        raise wrong_kind(self._model, "completions")

    def piece(self, index: int, part: Part, finish_reason: str | None = None) -> Json:
        delta: Json = {"content": part.text} if part.text else {}
        if index not in self._role_told:
            self._role_told.add(index)
            delta = {"role": "assistant", "content": part.text}
        if part.tool_calls:
            delta["tool_calls"] = [call.delta() for call in part.tool_calls]
        content: Json = {"delta": delta | _reasoning(part)} if self._chat else {"text": part.text}
        choice = self._choice(index, content, part.logprobs or None, finish_reason)
        piece = self._envelope("chat.completion.chunk", [choice])
        return piece | {"usage": None} if self._usage_follows else piece

    def usage_piece(self, tasks: Sequence[AsyncTask]) -> Json:
        return self._envelope("chat.completion.chunk", []) | {"usage": _usage(tasks, self._n)}

    def finish_reason(self, output: object) -> str:
        match output:
            case {"text": str(), "finish_reason": str(reason)}:
                return reason
        raise wrong_kind(self._model, "completions")

    def _calls(self, calls: object) -> Sequence[Call]:
        try:
            return read_calls(calls) if calls else ()
        except msgspec.ValidationError:
            raise wrong_kind(self._model, "tool calls in OpenAI's shape") from None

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


def _usage(tasks: Sequence[AsyncTask], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt, output = usage_total(tasks[::n], "prompt_tokens"), usage_total(tasks, "output_tokens")
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": usage_total(tasks[::n], "cached_tokens")},
        "completion_tokens_details": {"reasoning_tokens": usage_total(tasks, "reasoning_tokens")},
    }


def usage_total(tasks: Sequence[AsyncTask], name: str) -> int:
    return sum(task.tracked.usage().get(name, 0) for task in tasks)


def wrong_kind(model: str, wanted: str) -> ApiError:
    message = f"the handler of the queue {model!r} does not return {wanted}"
    return ApiError(400, "wrong_model", message, "model")
