"""Handlers that meet a device's errors: torch's own types on any machine, real ones on a GPU."""

import os

import torch

from .handlers import note


class Sticky:
    """As after a device-side assert: once a bad token has been seen, every call fails."""

    def __init__(self, device):
        note("loads", os.getpid())
        self.ruined = False

    def __call__(self, tokens):
        self.ruined |= max(tokens) >= 1000
        if self.ruined:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        return tokens


class Hungry:
    def __call__(self, tokens):
        if len(tokens) > 8 or -1 in tokens:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return tokens


class RealSticky:
    def __init__(self, device):
        note("loads", os.getpid())
        self.table = torch.arange(1000, device=device)

    def __call__(self, tokens):
        return self.table[torch.tensor(tokens, device=self.table.device)].tolist()


class RealHungry:
    def __init__(self, device):
        self.device = device
        self.bytes_each = int(torch.cuda.mem_get_info(device)[0] / 8.9)

    def __call__(self, tokens):
        count = 100 if -1 in tokens else len(tokens)
        torch.empty(count * self.bytes_each, dtype=torch.uint8, device=self.device)
        return tokens
