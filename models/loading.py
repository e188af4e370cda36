"""Loads a built-in handler's model onto its device, and refuses one that would answer wrongly.

The first line of each error says what to give instead.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import structlog
import torch
from torch import Tensor, nn

from ..base.errors import first_line
from ..base.host.allocator import keep_freed_memory
from ..base.host.devices import raise_if_poisoned
from .cuda import speed_ups
from .cuda.kernels import forbid_cudnn_attention
from .load_errors import why_not_loaded
from .precision import (
    Overflow,
    cpu_has_bfloat16,
    emulates_bfloat16,
    has_weights_in,
    prefers_float32,
    require_close,
)
from .weights import noting_missing_weights, used_weights

log = structlog.get_logger()

Model = TypeVar("Model", bound=nn.Module)

_NAMES_SHOWN = 8
_FLOAT16_EPSILONS = 32
"""How far float16 may move a float32 model's output: by 3%, to a cosine of 0.9995."""


def load_model(
    name: str,
    device: str,
    dtype: str,
    read: Callable[[str], Model],
    probe: Callable[[Model], Tensor],
) -> Model:
    """The model `name`, ready to run on `device`.

    `read` loads it in a dtype, on the CPU, so that a bad device is not reported as a bad model.
    `probe` runs it on a few texts, outside inference mode, and returns what it would serve.
    `auto` is the checkpoint's own dtype, unless the device is slow in that.
    For int8 the model is in float32, and the caller rounds its layers after its own checks.
    """
    target = torch.device(device)
    if dtype == "int8" and target.type != "cpu":
        raise ValueError(f"dtype int8 is for a CPU; on {device}, set it to float16 or bfloat16")
    if speed_ups.is_accelerator(target):
        forbid_cudnn_attention()
    else:
        # Else every layer's output is new pages, whose faults cost up to a third of a pass.
        keep_freed_memory(2**25, 2**28)
    if dtype == "bfloat16" and target.type == "cpu" and not cpu_has_bfloat16():
        detail = "this CPU only emulates bfloat16; float32 is faster, in twice the memory"
        log.warning("dtype_emulated", model=name, dtype=dtype, detail=detail)
    if dtype == "auto" and prefers_float32(target):
        dtype = "float32"
    with noting_missing_weights() as missing:
        model = read("float32" if dtype == "int8" else dtype)
    if dtype == "int8" and not any(type(module) is nn.Linear for module in model.modules()):
        raise ValueError(
            f"dtype int8 rounds linear layers, and the model {name!r} has none; set it to float32"
        )
    if dtype == "auto" and has_weights_in(model, torch.bfloat16) and emulates_bfloat16(target):
        del model, missing
        return _load_without_bfloat16(name, device, read, probe)
    model.to(target).eval()
    if lacking := used_weights(missing, lambda: probe(model)):
        more = f" and {len(lacking) - _NAMES_SHOWN} more" if len(lacking) > _NAMES_SHOWN else ""
        raise ValueError(
            f"the checkpoint {name!r} lacks weights that this handler uses, so they would be "
            f"random: {', '.join(lacking[:_NAMES_SHOWN])}{more}; give a model trained for this task"
        )
    with torch.inference_mode():
        if has_weights_in(model, torch.float16) and not probe(model).isfinite().all():
            raise Overflow("the model overflows in float16; set dtype to bfloat16 or float32")
    return model


def load_encoder(
    name: str,
    device: str,
    dtype: str,
    read: Callable[[str], Model],
    probe: Callable[[Model], Tensor],
) -> Model:
    """As `load_model`, but on a GPU `auto` is float16, unless that moves the probe's output.

    On a CPU, the model is in float32 for bfloat16 too, and the caller rounds its layers.
    """
    if dtype == "bfloat16" and not speed_ups.is_accelerator(torch.device(device)):
        dtype = "float32"
    load = partial(load_model, name, device, read=read, probe=probe)
    model = load(dtype)
    is_settled = dtype != "auto" or prefers_float32(torch.device(device))
    if is_settled or has_weights_in(model, torch.float16):
        return model
    with torch.inference_mode():
        expected = probe(model)
    coarser = torch.bfloat16 if expected.dtype == torch.bfloat16 else torch.float16

    def in_float16() -> Model:
        model = load("float16")
        with torch.inference_mode():
            complaint = "float16 moves the model's output"
            require_close(probe(model), expected, coarser, complaint, _FLOAT16_EPSILONS)
        return model

    del model
    gc.collect()  # Each copy must leave room for the next.
    try:
        return in_float16()
    except (ValueError, RuntimeError) as error:
        raise_if_poisoned(error, device)
        log.warning("float16_skipped", model=name, device=device, reason=first_line(error))
    gc.collect()
    return load("auto")


@contextmanager
def explaining_load_errors(name: str, kind: str) -> Iterator[None]:
    """Put the cause of a failed load in its first line. `kind` is what is wanted, as "a model"."""
    try:
        yield
    except Exception as error:
        reason = why_not_loaded(name, kind, error)
        raise OSError(f"cannot load the model {name!r}: {reason}\n{error}") from error


def require_vocabulary(name: str, tokenizer: Any) -> None:
    """Where its files are missing, transformers makes up a tokeniser that knows no word."""
    special = set(tokenizer.all_special_tokens)
    # SentencePiece's mark for a space is in such a tokeniser too.
    if not tokenizer.get_vocab().keys() - special - {"\N{LOWER ONE EIGHTH BLOCK}"}:
        raise OSError(
            f"cannot load the model {name!r}: it has no tokeniser files; save its tokeniser with it"
        )


def _load_without_bfloat16(
    name: str, device: str, read: Callable[[str], Model], probe: Callable[[Model], Tensor]
) -> Model:
    def load(dtype: str, reason: str) -> Model:
        log.warning("dtype_replaced", model=name, device=device, dtype=dtype, reason=reason)
        gc.collect()  # The copy that was tried before must leave room for this one.
        return load_model(name, device, dtype, read, probe)

    with suppress(Overflow):
        return load("float16", "the device has no native bfloat16")
    return load("float32", "the model overflows in float16")
