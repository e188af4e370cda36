"""The built-in `embed`, and `SentenceTransformer.encode` in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jitney import Queue

from ..harness import worker


@contextmanager
def embedders(
    url: str, name: str, device: str, dtype: str, texts: list[str], batch: int, *flags: str
) -> Iterator[tuple[Callable[[], Any], Callable[[], Any]]]:
    """Two calls that embed `texts`: through a worker with these flags, and in this process."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=device, model_kwargs={"dtype": dtype})
    flags += ("--model", name, "--instances", device, "--dtype", dtype)
    flags += ("--option", "long_text=truncate")  # As `encode` does, if the model's limit is low.
    with (
        worker(url, "embed", "embed", *flags, "--max-batch-size", str(batch)),
        Queue("embed", url) as queue,
    ):
        yield lambda: list(queue.map(texts)), lambda: model.encode(texts, batch_size=batch)
