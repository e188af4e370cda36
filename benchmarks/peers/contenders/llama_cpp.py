"""llama.cpp's server, built for this CPU, with a slot for each request and its prompt cache off."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...machine import CORES, LLAMA_SERVER
from ..clients.base import BlockingClient, Client
from ..converted import converted
from ..job import Job
from ..server import post_json, start_program, wait_until_healthy


@contextmanager
def start(job: Job) -> Iterator[Client]:
    def complete(request: dict[str, Any]) -> dict[str, Any]:
        body = {"prompt": request["prompt"], "n_predict": request["max_tokens"]}
        answer = post_json(job.port, "/completion", body | {"top_k": 1, "cache_prompt": False})
        return {"text": answer["content"], "output_tokens": answer["tokens_predicted"]}

    file = converted(job, _write) / "model.gguf"
    flags = ("--model", file, "--port", job.port, "--parallel", job.batch, "--threads", CORES)
    flags += ("--cache-ram", 0)  # Or it saves each slot's state, which no request here reuses.
    start_program([str(LLAMA_SERVER), *map(str, flags)])
    wait_until_healthy(job.port)
    with ThreadPoolExecutor(job.batch) as callers:
        yield BlockingClient(lambda request: callers.submit(complete, request), Future.result)


def _write(job: Job, folder: Path) -> None:
    from ..gguf_file import write_gguf

    write_gguf(job.model, folder / "model.gguf", eight_bit=job.dtype == "int8")
