"""The contenders. Each module has `start(job)`, which yields a Client, and holds its own tuning.

Every one runs a single copy of the handler or model, as if it owned one device.
"""

from typing import NamedTuple


class Contender(NamedTuple):
    label: str
    module: str
    peer: bool = False
    """Whether it runs in the peers' environment, and is frozen between its turns."""
    dtype: str = "float32"


CONTENDERS = {
    "jitney": Contender("jitney", "jitney"),
    "in-process": Contender("in-process", "in_process"),
    "bare": Contender("bare redis-py loop", "bare"),
    "bare-overlapped": Contender("bare loop, overlapped", "bare"),
    "celery": Contender("Celery", "celery", peer=True),
    "celery-batches": Contender("celery-batches", "celery", peer=True),
    "dramatiq": Contender("dramatiq", "dramatiq", peer=True),
    "litserve": Contender("LitServe", "litserve", peer=True),
    "mosec": Contender("mosec", "mosec", peer=True),
    "jitney-gateway": Contender("jitney's gateway", "gateway"),
    "jitney-bfloat16": Contender("jitney, bfloat16", "jitney", dtype="bfloat16"),
    "jitney-int8": Contender("jitney, int8", "jitney", dtype="int8"),
    "infinity": Contender("infinity", "infinity", peer=True),
    "onnxruntime": Contender("ONNX Runtime", "onnxruntime", peer=True),
    "onnxruntime-int8": Contender("ONNX Runtime, int8", "onnxruntime", True, "int8"),
    "ctranslate2": Contender("CTranslate2", "ctranslate2", peer=True),
    "ctranslate2-int8": Contender("CTranslate2, int8", "ctranslate2", True, "int8"),
    "openvino": Contender("OpenVINO", "openvino", peer=True),
    "openvino-bfloat16": Contender("OpenVINO, bfloat16", "openvino", True, "bfloat16"),
    "openvino-int8": Contender("OpenVINO, int8", "openvino", True, "int8"),
    "llama.cpp": Contender("llama.cpp", "llama_cpp", peer=True),
    "llama.cpp-int8": Contender("llama.cpp, 8-bit", "llama_cpp", True, "int8"),
}

PEERS = ("celery", "celery-batches", "dramatiq", "litserve", "mosec")
"""The queues and servers that can run any handler."""
