"""The self-tests at load. A faster path is taken only after matching the library's own output."""

from functools import partial
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ...base.errors import first_line
from ..graphs import Graphs
from ..precision import require_close
from ..speed_ups import attempt, is_accelerator
from .attention import Bucketed, PerSequence, Varlen
from .fixed import FixedPack
from .packed import PackedEncoder
from .padded import PaddedEncoder

# A CPU gains nothing from larger passes, and pays in full for the padding that they bring.
_CPU_PACKED_TOKENS = 2048
_CPU_PADDED_TOKENS = 512
_GPU_TOKENS = 16384

# Unequal neighbours show tokens that see across a boundary, and positions that do not restart.
# The last two are close enough in length for one to be padded to the other inside attention.
_PROBES = [
    "A shared taxi leaves when it is full.",
    "",
    "The first rider has waited long enough, so the driver pulls out into the rain. " * 10,
    "  Größe, naïveté, 東京 and 42% MORE!\n",
    "Is there room for one more?",
    "Is there room for two more, then?",
]


@torch.inference_mode()
def choose_encoder(
    model: SentenceTransformer, prompt: str | None, pass_tokens: int | None, cuda_graphs: bool
) -> tuple[PackedEncoder | PaddedEncoder, dict[str, Any]]:
    """The fastest encoder that is right for this model, and what to log of it."""
    on_gpu = is_accelerator(model.device)
    plain = model.encode(
        _PROBES, prompt=prompt, batch_size=1, convert_to_tensor=True, show_progress_bar=False
    )
    dtype = str(plain.dtype).removeprefix("torch.")
    if dtype == "float16" and not plain.isfinite().all():
        raise ValueError("the model overflows in float16; set dtype to bfloat16 or float32")

    packed = None
    try:
        tokens = pass_tokens or (_GPU_TOKENS if on_gpu else _CPU_PACKED_TOKENS)
        packed = PackedEncoder(model, prompt, tokens, Bucketed if on_gpu else PerSequence)
        reason = f"packed output matches plain output to {_compare(packed, plain):.0e}"
    except Exception as error:  # a model can object to packing in any way it likes
        if packed is not None:
            packed.release()
        tokens = pass_tokens or (_GPU_TOKENS if on_gpu else _CPU_PADDED_TOKENS)
        chosen = {"path": "padded", "dtype": dtype, "reason": first_line(error)}
        return PaddedEncoder(model, prompt, tokens), chosen
    speed_ups = _speed_up(packed, plain, cuda_graphs) if on_gpu else {}
    return packed, {"path": "packed", "dtype": dtype, "reason": reason, **speed_ups}


def _speed_up(packed: PackedEncoder, plain: Tensor, cuda_graphs: bool) -> dict[str, Any]:
    device, proven = plain.device, packed.layout
    packed.layout = Varlen.of
    if attempt("varlen_attention", device, partial(_compare, packed, plain)) is None:
        packed.layout = proven
        return {"varlen_attention": False, "cuda_graphs": 0}

    def record() -> int:
        packed.run = graphs = Graphs(FixedPack(packed), packed.run, device, plain.dtype)
        return graphs.count

    count = attempt("cuda_graphs", device, record) if cuda_graphs else None
    return {"varlen_attention": True, "cuda_graphs": count or 0}


def _compare(packed: PackedEncoder, plain: Tensor) -> float:
    vectors = packed.run(packed.in_one_pack(_PROBES))
    return require_close(vectors, plain, plain.dtype, "packed output differs from plain output")
