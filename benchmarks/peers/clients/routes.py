"""A request for each of the gateway's routes, and handlers that do next to nothing for them.

Every answer carries the last 32 characters of its input, so that it can be checked, and so that
only the way in grows with the input.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import msgspec
import numpy

from .base import Client
from .http import http_client

TAIL = 32
SHAPED = "shaped"
"""The queue that `shaped` serves."""
BOUNDARY = "boundary-of-the-benchmark"
FORM = f"multipart/form-data; boundary={BOUNDARY}"


def tails(texts: list[str]) -> list[str]:
    return [text[-TAIL:] for text in texts]


def shaped(inputs: list[Any]) -> list[Any]:
    """Each input's tail, in the shape that the route which sent it expects."""
    return [*map(_shaped, inputs)]


def _shaped(value: Any) -> Any:
    match value:
        case str():
            return numpy.frombuffer(value[-TAIL:].encode(), "uint8").astype("float32")
        case bytes():
            return {"text": value[-TAIL:].decode()}
        case {"documents": [text]}:
            return [{"index": 0, "score": 1.0, "text": text[-TAIL:]}]
        case {"prompt": text} | {"messages": [{"content": text}]}:
            return {"text": text[-TAIL:], "finish_reason": "stop"}
    raise ValueError(f"no route sends {value!r:.100}")


def form(file: bytes, **fields: str) -> bytes:
    head = f"--{BOUNDARY}\r\ncontent-disposition: form-data; name="
    text = "".join(f'{head}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    text += f'{head}"file"; filename="file"\r\n\r\n'
    return text.encode() + file + f"\r\n--{BOUNDARY}--\r\n".encode()


class Route(NamedTuple):
    path: str
    body: Callable[[Any], Any]
    """From an input to a request's JSON, or to its bytes if it has another content type."""
    output: Callable[[Any], Any]
    """From the answer's JSON to the output."""
    content_type: str = "application/json"

    def client(self, port: int, connections: int) -> AbstractContextManager[Client]:
        def encode(value: Any) -> bytes:
            return (
                body if isinstance(body := self.body(value), bytes) else msgspec.json.encode(body)
            )

        def decode(answer: bytes) -> Any:
            return self.output(msgspec.json.decode(answer))

        return http_client(port, self.path, self.content_type, encode, decode, connections)


def task_route(queue: str) -> Route:
    path = f"/queues/{queue}/tasks?wait=600"
    return Route(path, lambda value: {"input": value}, lambda answer: answer["output"])


def batch_route(queue: str) -> Route:
    """Its input and its output are lists."""
    return Route(
        f"/queues/{queue}/batches?wait=600",
        lambda values: {"inputs": values},
        lambda answer: [task["output"] for task in answer["tasks"]],
    )


EMBEDDINGS = Route(
    "/v1/embeddings",
    lambda text: {"model": SHAPED, "input": text},
    lambda answer: bytes(map(int, answer["data"][0]["embedding"])).decode(),
)
COMPLETIONS = Route(
    "/v1/completions",
    lambda text: {"model": SHAPED, "prompt": text},
    lambda answer: answer["choices"][0]["text"],
)
CHAT = Route(
    "/v1/chat/completions",
    lambda text: {"model": SHAPED, "messages": [{"role": "user", "content": text}]},
    lambda answer: answer["choices"][0]["message"]["content"],
)
RESPONSES = Route(
    "/v1/responses",
    lambda text: {"model": SHAPED, "input": text},
    lambda answer: answer["output"][0]["content"][0]["text"],
)
RERANK = Route(
    "/v2/rerank",
    lambda text: {"model": SHAPED, "query": "which", "documents": [text]},
    lambda answer: answer["results"][0]["document"]["text"],
)
TRANSCRIPTIONS = Route(
    "/v1/audio/transcriptions",
    lambda text: form(text.encode(), model=SHAPED),
    lambda answer: answer["text"],
    FORM,
)
INFERENCE = (EMBEDDINGS, COMPLETIONS, CHAT, RESPONSES, RERANK, TRANSCRIPTIONS)
