"""The embedding server infinity, on torch. It takes all texts at once, and sorts them itself."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..clients.base import BlockingClient, Client
from ..job import Job
from ..server import post_json, start_server, wait_until_healthy


class _Client(BlockingClient):
    def __init__(self, job: Job) -> None:
        super().__init__(lambda text: self.map([text]), lambda vectors: vectors[0])
        self._port = job.port

    def map(self, inputs: list[Any]) -> list[Any]:
        body = {"input": inputs, "encoding_format": "base64"}
        rows = post_json(self._port, "/embeddings", body)["data"]
        return [base64.b64decode(row["embedding"]) for row in rows]


@contextmanager
def start(job: Job) -> Iterator[Client]:
    start_server(__name__, DO_NOT_TRACK="1")
    wait_until_healthy(job.port)
    yield _Client(job)


def _serve(job: Job) -> None:
    import uvicorn
    from infinity_emb import EngineArgs, create_server

    # BetterTransformer and its own warm-up, both on by default, need an older transformers.
    engine = EngineArgs(
        model_name_or_path=job.model,
        batch_size=job.batch,
        device="cpu",
        dtype="float32",
        bettertransformer=False,
        model_warmup=False,
    )
    uvicorn.run(create_server(engine_args_list=[engine]), port=job.port, log_level="warning")


if __name__ == "__main__":
    _serve(Job.inherited())
