"""Shares a pack among a CPU's cores, so that each core runs whole texts on its own.

With 8 or 16 bits, an operation is over so soon that cores which share it mostly wait: for Python,
and for any one of them that another process has interrupted.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .packed import Pack

Run = Callable[[Pack], Tensor]

_MAX_STREAMS = 4
"""Python takes about a sixth of a stream's time, and only one stream can run it at a time."""
_MIN_TOKENS, _EVEN_ENOUGH = 64, 0.6
"""With smaller or less even shares, the cores do better to share each operation."""


def in_streams(run: Run) -> Run:
    """Gives what `run` gives. It is `run` itself where torch has one thread, or many."""
    count = torch.get_num_threads()
    if not 1 < count <= _MAX_STREAMS:
        return run
    streams, run_share = _single_threads(count), torch.inference_mode()(run)

    def shared(pack: Pack) -> Tensor:
        shares = _shares(pack, count)
        sizes = [sum(share.lengths) for share in shares]
        if min(sizes) < max(_MIN_TOKENS, _EVEN_ENOUGH * max(sizes)):
            return run(pack)
        return torch.cat(list(streams.map(run_share, shares)))

    return shared


def _shares(pack: Pack, count: int) -> list[Pack]:
    """Consecutive texts, cut where the numbers of tokens come nearest to equal."""
    offsets = np.cumsum([0, *pack.lengths])
    cuts = np.abs(offsets[:, None] - np.linspace(0, offsets[-1], count + 1)).argmin(axis=0)
    shares = []
    for first, end in pairwise(cuts):
        values = pack.values[:, offsets[first] : offsets[end]].copy()
        values[-1] -= first
        shares.append(replace(pack, lengths=pack.lengths[first:end], values=values))
    return shares


def _single_threads(count: int) -> ThreadPoolExecutor:
    """Threads in which torch uses no further ones."""
    all_started = threading.Barrier(count)

    def start(_: int) -> None:
        all_started.wait()
        torch.get_num_threads()  # A thread's first call sets its count, which would undo ours.
        torch.set_num_threads(1)

    threads = ThreadPoolExecutor(count, "stream")
    list(threads.map(start, range(count)))
    torch.set_num_threads(count)  # Threads that start later take the count that was set last.
    return threads
