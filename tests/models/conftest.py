import gc
from types import SimpleNamespace

import pytest
import torch

from jitney.models.cuda import graphs, speed_ups
from jitney.models.generation import paged
from support import fake_gpu


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """The model libraries hold millions of objects, which every full collection would walk."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seeded():
    """Or random weights and inputs would depend on which tests this process has run before."""
    torch.default_generator.manual_seed(0)


@pytest.fixture
def gpu(monkeypatch):
    """Makes the handlers take the CPU for a GPU on which every graph pays, and tells what ran."""
    seen = SimpleNamespace(kernel=fake_gpu.flash_attention, kernel_calls=0, recorder=None)
    seen.attend = fake_gpu.attend

    def kernel(*args, **options):
        seen.kernel_calls += 1
        return seen.kernel(*args, **options)

    def attend(*args):
        seen.kernel_calls += 1
        return seen.attend(*args)

    def recorder(device):
        seen.recorder = fake_gpu.Recorder(device)
        return seen.recorder

    kernels = SimpleNamespace(store=fake_gpu.store, attend=attend)
    monkeypatch.setattr(paged, "kernels", kernels, raising=False)
    monkeypatch.setattr(speed_ups, "is_accelerator", lambda _: True)
    monkeypatch.setattr(graphs, "Recorder", recorder)
    monkeypatch.setattr(graphs, "_seconds", lambda run, _: 1 if hasattr(run, "keywords") else 2)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "CPU")
        yield seen


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability(0) < (8, 0):
        pytest.skip("FlashAttention needs Ampere or later")


@pytest.fixture
def cudnn_seen():
    """For each module that has run, whether torch could then have picked cuDNN's attention."""
    seen = set()
    torch.backends.cuda.enable_cudnn_sdp(True)
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled())
    ):
        yield seen


@pytest.fixture
def skipped():
    """From captured logs: why each speed-up was skipped."""
    return lambda logs: {
        event["speed_up"]: event["reason"] for event in logs if event["event"] == "speed_up_skipped"
    }
