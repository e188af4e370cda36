"""The built-in `embed` handler: a text in, a vector out.

The vector equals what sentence-transformers gives for the same model. The packed path is used
only after it has matched the library's own output on probe texts.
"""

import numpy as np
import structlog
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from ..base.engine import Metered
from .clipping import Clipper
from .loading import load
from .packed import PackedEncoder
from .padded import PaddedEncoder
from .quiet import quiet_libraries

log = structlog.get_logger()

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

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


class Embed(Metered):
    """Embeds each text with `model`: a name on the Hugging Face Hub, or a folder.

    `prompt` goes before every text; `prompt_name` picks one of the model's own prompts instead.
    `pass_tokens` is the most tokens in one forward pass, which bounds memory.
    """

    def __init__(
        self,
        device: str = "cpu",
        model: str = DEFAULT_MODEL,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        pass_tokens: int | None = None,
    ) -> None:
        _check_options(prompt, prompt_name, pass_tokens)
        with quiet_libraries():
            loaded = load(model, device)
            prompt = _choose_prompt(loaded, prompt, prompt_name)
            self._clip = Clipper(loaded)
            self._encode, reason = _choose_encoder(loaded, prompt, pass_tokens)
        self.path = "packed" if isinstance(self._encode, PackedEncoder) else "padded"
        log.info("embed_path_chosen", model=model, device=device, path=self.path, reason=reason)

    def __call__(self, texts: list[str]) -> NDArray[np.float32]:
        if not texts:
            no_rows, self.usage = self([""])[:0], []
            return no_rows
        with torch.inference_mode():
            vectors, lengths = self._encode([self._clip(text) for text in texts])
            self.usage = [{"prompt_tokens": length} for length in lengths]
            return vectors.float().cpu().numpy()


def _check_options(prompt: object, prompt_name: object, pass_tokens: object) -> None:
    for name, value in (("prompt", prompt), ("prompt_name", prompt_name)):
        if value is not None and not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {value!r}")
    if prompt is not None and prompt_name is not None:
        raise ValueError("give prompt or prompt_name, not both")
    if pass_tokens is not None and (type(pass_tokens) is not int or pass_tokens < 1):
        raise ValueError(f"pass_tokens must be a whole number of at least 1, not {pass_tokens!r}")


def _choose_prompt(model: SentenceTransformer, prompt: str | None, name: str | None) -> str | None:
    if prompt is not None:
        return prompt
    if name is None:
        name = model.default_prompt_name
    if name is None:
        return None
    if name not in model.prompts:
        raise ValueError(
            f"the model has no prompt named {name!r}: use one of {sorted(model.prompts)}, "
            "or give the text itself as the option prompt"
        )
    return model.prompts[name]


def _choose_encoder(
    model: SentenceTransformer, prompt: str | None, pass_tokens: int | None
) -> tuple[PackedEncoder | PaddedEncoder, str]:
    """The packed encoder if it is right for this model, else the padded one; and why."""
    on_cpu = model.device.type == "cpu"
    packed_tokens = pass_tokens or (_CPU_PACKED_TOKENS if on_cpu else _GPU_TOKENS)
    padded_tokens = pass_tokens or (_CPU_PADDED_TOKENS if on_cpu else _GPU_TOKENS)
    padded = PaddedEncoder(model, prompt, padded_tokens)
    plain, _ = padded(_PROBES)
    # Rounding alone moves a half-precision model's output by more than the usual bound.
    tolerance = max(1e-4, 8 * torch.finfo(plain.dtype).eps)

    packed = None
    try:
        packed = PackedEncoder(model, prompt, packed_tokens)
        with torch.inference_mode():
            difference = _relative_difference(packed.in_one_pass(_PROBES), plain)
        if difference <= tolerance:
            return packed, f"packed output matches plain output to {difference:.0e}"
        reason = f"packed output differs from plain output by {difference:.0e}"
    except Exception as error:  # a model can object to packing in any way it likes
        reason = f"packing raised {type(error).__name__}: {error}"
    if packed is not None:
        packed.release()
    return padded, reason


def _relative_difference(vectors: torch.Tensor, expected: torch.Tensor) -> float:
    if vectors.shape != expected.shape:
        raise ValueError(f"the output's shape is {list(vectors.shape)}, not {list(expected.shape)}")
    distances = (vectors.float() - expected.float()).norm(dim=1)
    return float((distances / expected.float().norm(dim=1).clamp(min=1e-12)).max())
