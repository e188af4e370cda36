"""ONNX Runtime in-process, after its own optimiser for BERT, and for int8 its own quantiser."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy
import onnxruntime

from ...machine import CORES
from ..clients.base import Client
from ..clients.encoders import EncoderClient
from ..converted import converted
from ..job import Job

_EXPORTED = "Xenova/all-MiniLM-L6-v2"


@contextmanager
def start(job: Job) -> Iterator[Client]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(converted(job, _write) / "model.onnx", options)
    kind = "int32" if "int32" in session.get_inputs()[0].type else "int64"

    def forward(ids: numpy.ndarray, mask: numpy.ndarray) -> numpy.ndarray:
        fed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
        return session.run(None, {name: value.astype(kind) for name, value in fed.items()})[0]

    yield EncoderClient(job, forward)


def _write(job: Job, folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    file = str(folder / "model.onnx")
    optimize_model(hf_hub_download(_EXPORTED, "onnx/model.onnx")).save_model_to_file(file)
    if job.dtype == "int8":
        extra = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(file, file, per_channel=True, extra_options=extra)
