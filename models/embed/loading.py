"""Loads a sentence-transformers model, with the prompts that its weights can serve."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from torch import Tensor, nn

from ..loading import explaining_load_errors, load_encoder, require_vocabulary
from ..weights import noting_missing_weights, used_weights
from .calls import Model, Text
from .limits import correct_limits
from .padded import PaddedEncoder
from .probe import PROBES
from .prompts import Prompt, Prompts, choose_prompt

Kind = TypeVar("Kind", SentenceTransformer, CrossEncoder)


def load(
    name: str, device: str, dtype: str, prompt: str | None, prompt_name: str | None
) -> tuple[SentenceTransformer, Prompts]:
    """A route that lacks weights stops the load if it is the queue's. Else tasks cannot take it."""
    missing = WeakKeyDictionary[nn.Module, set[str]]()  # A copy in a dtype that failed must go.

    def read(dtype: str) -> SentenceTransformer:
        with noting_missing_weights() as noted:
            model = read_model(SentenceTransformer, name, dtype)
        missing.update(noted)
        return model

    def probe(model: SentenceTransformer) -> Tensor:
        return run_plainly(model, choose_prompt(model, prompt, prompt_name), PROBES)

    def is_whole(route: Prompt) -> bool:
        return not used_weights(dict(missing), partial(run_plainly, model, route, PROBES))

    model = load_encoder(name, device, dtype, read, probe)
    return model, Prompts(model, choose_prompt(model, prompt, prompt_name), is_whole)


def read_model(kind: type[Kind], name: str, dtype: str) -> Kind:
    # Converting afterwards would also round what transformers keeps wide, like RoPE's angles.
    options = None if dtype == "auto" else {"dtype": dtype}
    with explaining_load_errors(name, "a model"):
        model: Kind = kind(name, device="cpu", model_kwargs=options)
    for module in model.modules():
        if isinstance(module, Transformer) and module.tokenizer is not None:
            require_vocabulary(name, module.tokenizer)
    if options and model.transformers_model is None:  # Static embeddings ignore the options.
        model.to(getattr(torch, dtype))
    correct_limits(model)
    return model


def run_plainly(model: Model, prompt: Prompt, texts: Sequence[Text]) -> Tensor:
    """One text at a time. Unlike the library's own calls, it lets autograd see the weights."""
    encoder = PaddedEncoder(model, pass_tokens=1)
    return encoder.encode(encoder.tokenise(texts, prompt)[0])
