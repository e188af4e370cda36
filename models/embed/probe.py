"""The self-tests at load. A faster path is taken only after matching the library's own output."""

import random
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import structlog
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ...base.errors import first_line
from ...base.host.devices import raise_if_poisoned
from ..attention import CannotPack, replace_attention
from ..cuda import speed_ups
from ..cuda.graphs import Graphs
from ..precision import require_close
from . import on_cpu
from .calls import Model, Text
from .fixed import FixedPack
from .layouts import MAX_WINDOW, Bucketed, PerSequence, Varlen
from .packed import PackedEncoder
from .padded import PaddedEncoder
from .prompts import Prompt

log = structlog.get_logger()

# A CPU gains nothing from larger passes, and pays in full for the padding that they bring.
_CPU_PACKED_TOKENS = 2048
_CPU_PADDED_TOKENS = 512
_GPU_TOKENS = 16384
_PADDING_EPSILONS = 32
"""Loose, since a model that is wrongly thought to read its padding loses all batching."""

# The first two are short, and fill the CUDA graphs as these are recorded.
# Unequal neighbours show tokens that see across a boundary, and positions that do not restart.
# The last two are close enough in length for one to be padded to the other inside attention.
PROBES = [
    "A shared taxi leaves when it is full.",
    "",
    "The first rider has waited long enough, so the driver pulls out into the rain. " * 10,
    "  Größe, naïveté, 東京 and 42% MORE!\n",
    "Is there room for one more?",
    "Is there room for two more, then?",
]


@torch.inference_mode()
def choose_encoder(
    model: Model,
    prompts: list[Prompt],
    probes: Sequence[Text],
    pass_tokens: int | None,
    cuda_graphs: bool,
    dtype: str,
) -> tuple[PackedEncoder | PaddedEncoder, dict[str, Any]]:
    """The fastest encoder that is right under all the prompts, and what to log of it.

    The first prompt is the queue's own.
    """
    on_gpu = speed_ups.is_accelerator(model.device)
    probes = [*probes, *_probes_past_the_window(model)]
    plain = {prompt: _library_output(model, probes, prompt) for prompt in prompts}
    chosen: dict[str, Any] = {"dtype": str(plain[prompts[0]].dtype).removeprefix("torch.")}
    encoder: PackedEncoder | PaddedEncoder
    try:
        tokens = pass_tokens or default_pass_tokens(model)
        encoder = PackedEncoder(model, tokens, Bucketed if on_gpu else PerSequence)
        path = _PackedPath(encoder, probes, plain)
        distance = replace_attention(encoder.backbone, path.compare)
        reason = f"packed output matches plain output to {distance:.0e}"
        chosen |= {"path": "packed", "reason": reason}
    except CannotPack as refusal:
        tokens = pass_tokens or (_GPU_TOKENS if on_gpu else _CPU_PADDED_TOKENS)
        if reason := _why_not_padded(model, probes, plain):
            tokens = 1
            detail = "the model cannot ignore padding, so each text takes a pass of its own"
            log.warning("texts_unbatched", detail=detail, reason=reason)
        encoder, path = PaddedEncoder(model, tokens), None
        chosen |= {"path": "padded", "reason": str(refusal)}
    if on_gpu:
        chosen |= speed_ups.speed_up(path, "varlen_attention", model.device, cuda_graphs)
    else:
        chosen |= on_cpu.speed_up(model, encoder, dtype, partial(_outputs, encoder, probes, plain))
    return encoder, chosen


def default_pass_tokens(model: Model) -> int:
    return _GPU_TOKENS if speed_ups.is_accelerator(model.device) else _CPU_PACKED_TOKENS


def _probes_past_the_window(model: Model) -> list[Text]:
    """A text that is twice as long as the model's sliding window, if the model has one.

    On shorter texts a window has no effect, so they would not show that it is applied wrongly.
    """
    owners = (one for module in model.modules() for one in (module, getattr(module, "config", 0)))
    windows = {getattr(owner, "sliding_window", None) for owner in owners}
    window = max((one for one in windows if isinstance(one, int) and one <= MAX_WINDOW), default=0)
    if window <= 0:
        return []
    words = random.Random(0).choices(" ".join(PROBES).split(), k=2 * window)
    text = " ".join(words)
    return [text if isinstance(model, SentenceTransformer) else (PROBES[0], text)]


def _outputs(
    encoder: Any, probes: Sequence[Text], plain: dict[Prompt, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """For each prompt, the encoder's output on the probes, and the plain one."""
    return [(encoder.encode(encoder.tokenise(probes, one)[0]), plain[one]) for one in plain]


def _why_not_padded(model: Model, probes: Sequence[Text], plain: dict[Prompt, Tensor]) -> str:
    """Empty if the probes keep their outputs when they are padded to share one pass.

    Some models have no mask, count padding as positions, or know another padding token.
    """
    encoder = PaddedEncoder(model, sys.maxsize)
    complaint = "padded output differs from plain output"
    try:
        for rows, expected in _outputs(encoder, probes, plain):
            require_close(rows, expected, expected.dtype, complaint, _PADDING_EPSILONS)
    except Exception as error:  # also the model's own, such as for lack of a padding token
        raise_if_poisoned(error, model.device)
        return first_line(error)
    return ""


def _library_output(model: Model, texts: Any, prompt: Prompt) -> Tensor:
    options: dict[str, Any] = prompt.keywords | {
        "prompt": prompt.text,
        "batch_size": 1,
        "convert_to_tensor": True,
        "show_progress_bar": False,
    }
    if isinstance(model, SentenceTransformer):
        vectors: Tensor = model.encode(texts, **options)
        return vectors
    scores: Tensor = model.predict(texts, activation_fn=torch.nn.Identity(), **options)
    return scores[:, None].to(model.dtype)


class _PackedPath:
    """Checks a packed encoder, and each speed-up for it, against the probes' plain outputs."""

    graph_count = 0

    def __init__(
        self, encoder: PackedEncoder, probes: Sequence[Text], plain: dict[Prompt, Tensor]
    ) -> None:
        self._encoder = encoder
        self._probes = probes
        self._plain = plain

    def compare(self) -> float:
        distances = []
        for prompt, plain in self._plain.items():
            rows = self._encoder.run(self._encoder.in_one_pack(self._probes, prompt))
            complaint = "packed output differs from plain output"
            distances.append(require_close(rows, plain, plain.dtype, complaint))
        return max(distances)

    def use_attention_kernel(self) -> None:
        proven, self._encoder.layout = self._encoder.layout, Varlen.of
        try:
            self.compare()
        except Exception:
            self._encoder.layout = proven
            raise

    def use_cuda_graphs(self) -> None:
        encoder, (prompt, plain) = self._encoder, next(iter(self._plain.items()))
        fixed = FixedPack(encoder, self._probes[:2], prompt)
        graphs = Graphs(fixed, encoder.run, plain.device, plain.dtype)
        encoder.run, self.graph_count = graphs, graphs.count
