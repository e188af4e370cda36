"""Loads a transformers pipeline, and refuses one whose model would answer wrongly."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...base.host.devices import raise_if_poisoned
from ..loading import explaining_load_errors, load_model, require_vocabulary
from .entities import WholeTextEntities
from .tasks import ENTITIES, SPEECH

_EPSILONS = 16
"""How far rounding may move the logits, in the gaps between neighbouring numbers."""


class _Loaded(nn.Module):
    """A pipeline in the form of a module, which is what `load_model` moves and examines."""

    def __init__(self, pipe: Any) -> None:
        super().__init__()
        self.pipe = pipe
        self.model = pipe.model


class _Intercepted(Exception):
    """Ends a pipeline's call at a module, and carries that module's arguments."""


def read_architectures(name: str) -> list[str]:
    with explaining_load_errors(name, "a model"):
        return (
            transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).architectures
            or []
        )


def load(
    name: str,
    task: Any,
    device: str,
    dtype: str,
    configure: Callable[[Any], None],
    run_sample: Callable[[Any], object],
) -> Any:
    """`configure` applies the options to a new pipeline. `run_sample` calls it with one item."""
    if dtype == "int8":
        raise ValueError("dtype int8 is for embed, rerank and generate; set it to float32")

    def read(dtype: str) -> _Loaded:
        with explaining_load_errors(name, "a model"):
            pipe = transformers.pipeline(
                task,
                name,
                device="cpu",
                dtype=dtype,
                trust_remote_code=False,
                pipeline_class=WholeTextEntities if task == ENTITIES else None,
            )
        if pipe.tokenizer is not None:
            require_vocabulary(name, pipe.tokenizer)
        configure(pipe)
        return _Loaded(pipe)

    def probe(loaded: _Loaded) -> Tensor:
        model = loaded.model
        loaded.pipe.device = model.device
        # Generating runs the encoder first, and gives the model only its outputs.
        generates = model.config.is_encoder_decoder and task == SPEECH
        parts = [model, model.get_encoder()] if generates else [model]
        run = partial(run_sample, loaded.pipe)
        return torch.cat([_first_output(part, run).float().flatten() for part in parts])

    pipe = load_model(name, device, dtype, read, probe).pipe
    pipe.device = pipe.model.device
    return pipe


@torch.inference_mode()
def ignores_padding(pipe: Any, alone: Callable[[], object], padded: Callable[[], object]) -> bool:
    """Whether a text gets the same logits when it shares a pass with a longer one.

    `alone` calls the pipeline with the text, and `padded` with the text and then a longer one.
    Some models have no mask, count padding as positions, or know another padding token.
    """
    expected = _first_output(pipe.model, alone)[0].float()
    try:
        logits = _first_output(pipe.model, padded)[0].float()
    except Exception as error:  # such as for lack of a padding token
        raise_if_poisoned(error, pipe.device)
        return False
    # Where each token has logits, those of the padding are left out.
    on_left = pipe.tokenizer.padding_side == "left"
    logits = logits[-len(expected) :] if on_left else logits[: len(expected)]
    limit = max(1e-4, _EPSILONS * torch.finfo(pipe.model.dtype).eps)
    # Logits near zero have no scale of their own.
    return bool((logits - expected).norm() <= limit * expected.norm().clamp(min=1))


def _first_output(module: nn.Module, run: Callable[[], object]) -> Tensor:
    """The main output of the module's first call in `run`, which a pipeline hides from autograd."""

    def intercept(_: nn.Module, arguments: Any, keywords: Any) -> None:
        raise _Intercepted(arguments, keywords)

    try:
        with module.register_forward_pre_hook(intercept, with_kwargs=True):
            run()
    except _Intercepted as call:
        arguments, keywords = call.args
        output: Tensor = module(*arguments, **keywords)[0]
        return output
    raise ValueError("the pipeline never calls its model, so that cannot be checked")
