"""Which graphs are kept, on a pass so simple that its cost and its faults can be set."""

import time

import numpy as np
import pytest
import torch

from jitney.models import graphs
from jitney.models.graphs import Graphs, Shape
from jitney.models.speed_ups import attempt
from jitney.models.transfer import upload
from support import fake_gpu

CPU = torch.device("cpu")


class Doubling:
    shapes = (Shape(2, 1), Shape(4, 1))

    def shape_of(self, work):
        return next((shape for shape in self.shapes if len(work) <= shape.sequences), None)

    def sample(self, shape):
        return [7] * shape.sequences

    def pad(self, work, shape):
        return np.array(work + [0] * (shape.sequences - len(work)))

    def run(self, inputs, shape):
        return 2.0 * inputs[:, None]


def build(fixed, device=CPU, pause_s=0.02):
    """The graphs, and the work that is run without one from then on."""
    eagerly = []

    def eager(work):
        eagerly.append(work)
        time.sleep(pause_s)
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


def test_a_graph_that_is_slower_is_dropped(device):
    class SlowWhenLarge(Doubling):
        def pad(self, work, shape):
            time.sleep(0.05 * (shape.sequences == 4))
            return super().pad(work, shape)

    run, eagerly = build(SlowWhenLarge(), device)
    assert [run(work).sum() for work in ([1], [1, 2, 3])] == [2, 12]
    assert (run.count, eagerly) == (1, [[1, 2, 3]])
    SlowWhenLarge.shapes = (Shape(4, 1),)
    with pytest.raises(ValueError, match="none of 1 graphs is faster"):
        build(SlowWhenLarge(), device, pause_s=0)


def test_a_graph_that_has_frozen_a_value_is_refused(device):
    class Frozen(Doubling):
        def run(self, inputs, shape):
            if not hasattr(self, "cached"):
                self.cached = inputs.clone()
            return super().run(self.cached[: len(inputs)], shape)

    with pytest.raises(ValueError, match="a graph differs from its pass"):
        build(Frozen(), device)


def test_a_pass_that_waits_for_the_device_is_refused_and_harms_nothing(device):
    class Waiting(Doubling):
        def run(self, inputs, shape):
            return super().run(inputs, shape) + 0 * inputs[0].item()

    with pytest.raises(RuntimeError, match="synchronizing"):
        build(Waiting(), device)
    assert attempt("cuda_graphs", device, lambda: build(Waiting(), device)) is None
    assert build(Doubling(), device)[0]([5]).item() == 10


def test_only_cuda_records():
    with pytest.raises(NotImplementedError, match="cpu is not a CUDA device"):
        build(Doubling())


@pytest.mark.gpu
def test_an_upload_does_not_wait_for_the_device_and_keeps_its_values():
    device, values = torch.device("cuda:0"), np.arange(1000)
    upload(values, device)
    with graphs._waiting_forbidden():
        copies = [upload(values + n, device) for n in range(100)]
    assert [copy[-1].item() for copy in copies] == list(range(999, 1099))
