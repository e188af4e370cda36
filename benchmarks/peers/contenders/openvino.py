"""OpenVINO in-process, with its hint for throughput, which runs several batches side by side.

The model comes from its own converter. For int8, NNCF quantises weights and activations in its mode
for transformers, from 300 samples, and the rest runs in the CPU's default type.
"""

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import openvino

from ..clients.base import Client
from ..clients.encoders import EncoderClient
from ..converted import converted
from ..job import Job

_PRECISION = {
    "float32": {"INFERENCE_PRECISION_HINT": "f32"},
    "bfloat16": {"INFERENCE_PRECISION_HINT": "bf16"},
    "int8": {},
}


@contextmanager
def start(job: Job) -> Iterator[Client]:
    settings = {"PERFORMANCE_HINT": "THROUGHPUT"} | _PRECISION[job.dtype]
    model = openvino.compile_model(converted(job, _write) / "model.xml", "CPU", settings)
    streams = model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(streams):
        idle.put(model.create_infer_request())

    def forward(ids: numpy.ndarray, mask: numpy.ndarray) -> Any:
        request = idle.get()
        tokens = request.infer({"input_ids": ids, "attention_mask": mask.astype("int64")})[0]
        idle.put(request)
        return tokens

    yield EncoderClient(job, forward, streams)


def _write(job: Job, folder: Path) -> None:
    import nncf
    from transformers import AutoModel, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(job.model)

    def tokens(texts: Any) -> dict[str, Any]:
        options = {"padding": True, "return_token_type_ids": False, "return_tensors": "pt"}
        return dict(tokenizer(texts, **options))

    plain = AutoModel.from_pretrained(job.model, add_pooling_layer=False)
    model = openvino.convert_model(plain, example_input=tokens(job.samples[:2]))
    if job.dtype == "int8":
        samples = nncf.Dataset(job.samples, tokens)
        model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
