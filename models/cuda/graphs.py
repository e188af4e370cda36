"""CUDA graphs, for passes so small that launching their kernels takes longer than running them.

A graph repeats one pass on fixed buffers, so work is padded to one of a few shapes. A shape uses
its graph only if, at load, that agreed with the ordinary pass and was faster.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..precision import require_close
from .transfer import upload

Work = TypeVar("Work", bound=Sized)

_TIMINGS = 3
_FREE_TOKENS = 256
"""Up to about so many tokens, a pass takes the time of reading the weights, whatever its size."""
# Loose, since the worst of hundreds of rows counts, and a faulty graph is wrong altogether.
_EPSILONS = 32

# Destroying a graph frees cuBLAS's workspace for its stream, which the other graphs of that stream
# still write to (pytorch/pytorch#193402). So none is destroyed, not even one that is never used.
_every_graph: list[torch.cuda.CUDAGraph] = []


class Shape(NamedTuple):
    """The size that a graph pads its work to."""

    sequences: int
    tokens: int


class FixedPass(Protocol[Work]):
    """A pass whose kernels depend on a shape alone. It yields a row for each item of its work."""

    shapes: list[Shape]
    max_inputs: int
    """The most that `pad` returns."""

    def shape_of(self, work: Work) -> Shape | None:
        """The shape that the work is padded to, if there is one."""

    def sample(self, shape: Shape) -> Work:
        """Work of that shape with about the most padding, where a graph gains the least."""

    def pad(self, work: Work, shape: Shape) -> NDArray[np.int64]:
        """All that `run` may know of the work, in one row. Other numbers follow it there."""

    def run(self, inputs: Tensor, shape: Shape) -> Tensor:
        """`shape.sequences` rows, the work's first. Inputs that are all zero must be harmless."""


class Graphs(Generic[Work]):
    """Runs work by replaying the graph of its shape, or through `eager` where there is none.

    Building it raises if a graph is wrong, or if none is faster than `eager`.
    """

    def __init__(
        self,
        fixed: FixedPass[Work],
        eager: Callable[[Work], Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._fixed = fixed
        self._eager = eager
        self._device = device
        self._graphs: dict[Shape, Callable[[], None]] = {}
        self._inputs = torch.empty(fixed.max_inputs, dtype=torch.int64, device=device)
        self._outputs: Tensor | None = None
        recorder = Recorder(device)
        # The largest first, so that the others fit in the memory that it took.
        for shape in sorted(fixed.shapes, key=math.prod, reverse=True):
            work = fixed.sample(shape)
            # Recorded on other inputs than the sample, which shows any value that it has frozen.
            self._inputs.zero_()
            self._graphs[shape] = recorder.record(partial(self._run, shape))
            replay = partial(self._replay, shape=shape)
            complaint = "a graph differs from its pass"
            require_close(replay(work), eager(work), dtype, complaint, _EPSILONS)
            if _seconds(replay, work) >= _seconds(eager, work):
                del self._graphs[shape]
        if not self._graphs:
            raise ValueError(f"none of {len(fixed.shapes)} graphs is faster than its pass")

    @property
    def count(self) -> int:
        return len(self._graphs)

    def __call__(self, work: Work) -> Tensor:
        shape = self._fixed.shape_of(work)
        return self._replay(work, shape) if shape in self._graphs else self._eager(work)

    def _run(self, shape: Shape) -> None:
        rows = self._fixed.run(self._inputs, shape)
        if self._outputs is None:  # The first rehearsal shows their width and type.
            height = max(shape.sequences for shape in self._fixed.shapes)
            self._outputs = rows.new_empty((height, rows.shape[1]))
        self._outputs[: len(rows)].copy_(rows)

    def _replay(self, work: Work, shape: Shape) -> Tensor:
        inputs = self._fixed.pad(work, shape)
        self._inputs[: len(inputs)] = upload(inputs, self._device)
        self._graphs[shape]()
        assert self._outputs is not None
        return self._outputs[: len(work)].clone()  # The next replay overwrites them.


class Recorder:
    """Captures CUDA graphs, which then last as long as the process.

    Its graphs share their memory, so each must leave its results in a buffer made outside it.
    """

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise NotImplementedError(f"{device} is not a CUDA device")
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._memory = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """Rehearse `run`, and return what launches its kernels again."""
        graph = torch.cuda.CUDAGraph()
        _every_graph.append(graph)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            run()  # Libraries set themselves up on first use, which cannot be recorded.
            # A pass that waits for the device, as one that reads a value back does, would break
            # the recording in a way that torch does not recover from. Here it only raises.
            with _waiting_forbidden():
                run()
            with torch.cuda.graph(graph, pool=self._memory, stream=self._stream):
                run()
        return graph.replay


def check_cuda_graphs(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"cuda_graphs must be true or false, not {value!r}")
    return value


def graph_sizes(first: int, last: int) -> list[int]:
    """From `first` to `last`. They double until padding costs time, and then grow slowly."""
    sizes = [first]
    while sizes[-1] < last:
        power = 1 << sizes[-1].bit_length() - 1
        sizes.append(sizes[-1] + (power if power < _FREE_TOKENS else power // 4))
    return [*sizes[:-1], last]


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)


def _seconds(run: Callable[[Work], Tensor], work: Work) -> float:
    times = []
    for _ in range(_TIMINGS):
        began = perf_counter()
        run(work)[0, 0].item()  # Reading a value waits for the device.
        times.append(perf_counter() - began)
    return min(times)
