"""Which graphs are kept, on a pass so simple that its cost and its faults can be set."""

import gc
import weakref
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from jitney.models.cuda import graphs
from jitney.models.cuda.graphs import Graphs, Shape
from jitney.models.cuda.speed_ups import attempt
from jitney.models.cuda.transfer import download, upload, use_pinned_memory
from support import fake_gpu

CPU = torch.device("cpu")
CLOCK = SimpleNamespace(now=0)


@pytest.fixture(autouse=True)
def _virtual_clock(monkeypatch):
    monkeypatch.setattr(graphs, "perf_counter", lambda: CLOCK.now)


class Doubling:
    shapes = (Shape(2, 1), Shape(4, 1))
    max_inputs = 4

    def shape_of(self, work):
        return next((shape for shape in self.shapes if len(work) <= shape.sequences), None)

    def sample(self, shape):
        return [7] * shape.sequences

    def pad(self, work, shape):
        return np.array(work + [0] * (shape.sequences - len(work)))

    def run(self, inputs, shape):
        return 2.0 * inputs[: shape.sequences, None]


class SlowWhenLarge(Doubling):
    def pad(self, work, shape):
        CLOCK.now += 5 if shape.sequences == 4 else 1
        return super().pad(work, shape)


def build(fixed, device=CPU, eager_s=2):
    """The graphs, and the work that is run without one from then on."""
    eagerly = []

    def eager(work):
        eagerly.append(work)
        CLOCK.now += eager_s
        return 2.0 * torch.tensor(work, device=device)[:, None]

    built = Graphs(fixed, eager, device, torch.float32)
    eagerly.clear()
    return built, eagerly


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "Recorder", fake_gpu.Recorder)
    return torch.device(request.param)


def test_work_that_fits_is_replayed_and_earlier_outputs_stay(device):
    run, eagerly = build(Doubling(), device)
    works = [[1], [2, 3], [4, 5, 6], [1, 2, 3, 4, 5], [9]]
    outputs = [run(work) for work in works]
    assert [rows.flatten().tolist() for rows in outputs] == [[2 * n for n in w] for w in works]
    assert (run.count, eagerly) == (2, [[1, 2, 3, 4, 5]])


def test_a_graph_that_is_slower_is_not_used(device):
    run, eagerly = build(SlowWhenLarge(), device)
    assert [run(work).sum() for work in ([1], [1, 2, 3])] == [2, 12]
    assert (run.count, eagerly) == (1, [[1, 2, 3]])
    with pytest.raises(ValueError, match="none of 2 graphs is faster"):
        build(SlowWhenLarge(), device, eager_s=1)


@pytest.mark.parametrize(
    ("eager_s", "fault", "captured"),
    [(2, None, 2), (1, None, 2), (2, "replay", 1), (2, "capture", 1)],
    ids=["one_pays", "none_pays", "one_is_wrong", "a_capture_fails"],
)
def test_no_graph_is_ever_destroyed(monkeypatch, eager_s, fault, captured):
    made, fixed = [], SlowWhenLarge()

    class Graph:
        def __init__(self):
            made.append(weakref.ref(self))

        def replay(self):
            if fault != "replay":
                self.run()

    class Recorder(graphs.Recorder):
        """The real one, whose calls to CUDA go to stand-ins."""

        def __init__(self, _):
            super().__init__(torch.device("cuda:0"))

        def record(self, run):
            replay = super().record(run)
            replay.__self__.run = run
            return replay

    def capture(*_, **__):
        if fault == "capture":
            raise ValueError("the capture failed")
        return nullcontext()

    for name in ("Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(graphs, "_waiting_forbidden", nullcontext)
    monkeypatch.setattr(graphs, "Recorder", Recorder)
    with suppress(ValueError):
        build(fixed, eager_s=eager_s)
    gc.collect()
    assert [graph() is not None for graph in made] == [True] * captured


def test_a_graph_that_has_frozen_a_value_is_refused(device):
    class Frozen(Doubling):
        def run(self, inputs, shape):
            if not hasattr(self, "cached"):
                self.cached = inputs.clone()
            return super().run(self.cached, shape)

    with pytest.raises(ValueError, match="a graph differs from its pass"):
        build(Frozen(), device)


def test_a_pass_that_waits_for_the_device_is_refused_and_harms_nothing(device):
    class Waiting(Doubling):
        def run(self, inputs, shape):
            return super().run(inputs, shape) + 0 * inputs[0].item()

    with pytest.raises(RuntimeError, match="synchronizing"):
        build(Waiting(), device)
    assert attempt("cuda_graphs", device, lambda: build(Waiting(), device)) is False
    assert build(Doubling(), device)[0]([5]).item() == 10


def test_only_cuda_records():
    with pytest.raises(NotImplementedError, match="cpu is not a CUDA device"):
        build(Doubling())


@pytest.mark.gpu
def test_an_upload_does_not_wait_for_the_device_and_keeps_its_values():
    device, values = torch.device("cuda:0"), np.arange(1000)
    use_pinned_memory(device)
    upload(values, device)
    with graphs._waiting_forbidden():
        copies = [upload(values + n, device) for n in range(100)]
    assert [copy[-1].item() for copy in copies] == list(range(999, 1099))


@pytest.mark.gpu
def test_a_download_does_not_wait_for_work_that_is_queued_after_it():
    device = torch.device("cuda:0")
    use_pinned_memory(device)
    values = torch.arange(3, device=device)
    values.add_(1)  # Loading a kernel, at its first use, would wait for the device.
    read = download(values)
    torch.cuda._sleep(10**9)
    values.add_(1)
    assert read() == [[1, 2, 3]]
    assert not torch.cuda.current_stream().query()
