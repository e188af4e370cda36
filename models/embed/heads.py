"""Runs the scoring head of a half-precision cross-encoder in float32.

bfloat16 has only 128 numbers between 8 and 16, so scores that are rounded to it often tie.
"""

from typing import Any

import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from torch import Tensor, nn


def score_in_float32(model: CrossEncoder) -> None:
    backbone: Any = model.transformers_model
    if backbone is None or backbone.dtype == torch.float32:
        return
    if isinstance(last := model[-1], LogitScore):
        _keep_scored_words(backbone.get_output_embeddings(), last)
    pooler = getattr(backbone.base_model, "pooler", None) or nn.Identity()
    body = set(backbone.base_model.modules()) - set(pooler.modules())
    for module in model.modules():
        if module not in body and list(module.parameters(recurse=False)):
            module.float().register_forward_pre_hook(_widen)


def _keep_scored_words(head: nn.Linear, score: LogitScore) -> None:
    """A language model's head is huge, and is often its embeddings too. Two rows make the score."""
    words = [score.true_token_id, score.false_token_id or 0]
    for name, weight in list(head.named_parameters()):
        setattr(head, name, nn.Parameter(weight.detach()[words]))
    score.true_token_id = 0
    score.false_token_id = None if score.false_token_id is None else 1


def _widen(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(one.float() if isinstance(one, Tensor) else one for one in arguments)
