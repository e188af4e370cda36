"""CTranslate2 in-process, on the model as its own converter writes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ctranslate2
import numpy

from ...machine import CORES
from ..clients.base import Client
from ..clients.encoders import EncoderClient
from ..converted import converted
from ..job import Job


@contextmanager
def start(job: Job) -> Iterator[Client]:
    folder = str(converted(job, _write))
    encoder = ctranslate2.Encoder(folder, compute_type=job.dtype, intra_threads=CORES)

    def forward(ids: numpy.ndarray, mask: numpy.ndarray) -> numpy.ndarray:
        rows = [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
        return numpy.array(encoder.forward_batch(rows).last_hidden_state)

    yield EncoderClient(job, forward)


def _write(job: Job, folder: Path) -> None:
    ctranslate2.converters.TransformersConverter(job.model).convert(str(folder), force=True)
