"""Watches the forward passes of `embed` and `rerank`."""

import torch
from sentence_transformers.base.modules import Transformer


def shapes_of_passes(handler, inputs):
    """The shape of the token ids in each forward pass."""
    shapes = []

    def record(module, args):
        if isinstance(module, Transformer):
            shapes.append(tuple(args[0]["input_ids"].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        handler(inputs)
    return shapes
