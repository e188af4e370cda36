"""The default batch of `embed` and `rerank` suits the devices that the queue starts on."""

import pytest

from jitney.base.host import nvidia
from jitney.config.sources import load_worker


@pytest.mark.parametrize(
    ("handler", "flags", "gpus", "size"),
    [
        ("embed", {}, 1, 256),
        ("rerank", {}, 2, 64),
        ("embed", {"instances": "cuda:0"}, 0, 256),
        ("embed", {}, 0, 32),
        ("embed", {"instances": "cuda:0,cpu"}, 1, 32),
        ("embed", {"max_batch_size": 32}, 1, 32),
        ("generate", {}, 1, 32),
    ],
)
def test_the_default_batch_is_larger_on_gpus(monkeypatch, handler, flags, gpus, size):
    monkeypatch.setattr(nvidia, "_inspect_in_another_process", lambda: nvidia.Host(gpus=gpus))
    assert load_worker([handler], flags).queues[handler].max_batch_size == size
