"""What a contender is asked to serve. It reaches every process through the environment."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from .. import handlers

WINDOW = 1024
"""The most tasks that any client keeps in flight."""

_VARIABLE = "PEERS_JOB"


class Job(NamedTuple):
    handler: str
    """embed, generate, or a function in benchmarks.handlers."""
    batch: int = 64
    for_latency: bool = False
    """Whether peers take their settings for short waits, or those for throughput."""
    connections: int = WINDOW
    """For those that speak HTTP."""
    model: str = ""
    device: str = "cpu"
    samples: Sequence[str] = ()
    """Texts for an engine to calibrate itself on. They are like those that are timed."""
    contender: str = ""
    dtype: str = "float32"
    redis_url: str = ""
    port: int = 0

    @classmethod
    def inherited(cls) -> Self:
        return cls(*json.loads(os.environ[_VARIABLE]))

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}

    def load(self) -> Callable[[list[Any]], list[Any]]:
        """The handler as peers run it. A vector is raw bytes, the cheapest form to send."""
        if self.handler != "embed":
            return getattr(handlers, self.handler)
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(self.model, device=self.device)

        def embed(texts: list[str]) -> list[bytes]:
            vectors = model.encode(texts, batch_size=self.batch, show_progress_bar=False)
            return [vector.tobytes() for vector in vectors.astype("float32", copy=False)]

        return embed
