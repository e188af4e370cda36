"""A worker loads a model's same files again without the Hub, until it is told to reload."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from support.hub import Hub
from support.waiting import until

MINILM, NAME = "sentence-transformers/all-MiniLM-L6-v2", "acme/mini"
FILES = ["*.json", "model.safetensors"]


@pytest.fixture
def served(rig):
    """MiniLM from a stand-in Hub. `publish` gives it a revision that pools another way."""
    folder = shutil.copytree(snapshot_download(MINILM, allow_patterns=FILES), rig.folder / "model")
    cache = rig.folder / "cache"

    def publish():
        pooling = {"word_embedding_dimension": 384, "pooling_mode_cls_token": True}
        pooling["pooling_mode_mean_tokens"] = False
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        hub.publish(folder)

    def fetch():
        program = f"import huggingface_hub; huggingface_hub.snapshot_download({NAME!r})"
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)

    def start(**settings):
        return rig.worker("q=embed", model=NAME, environment=environment, **settings)

    with closing(Hub(NAME)) as hub:
        hub.publish(folder)
        # Nothing of the machine's own token or cache may reach the stand-in.
        environment = {k: v for k, v in rig.environment.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache), "HF_HUB_DISABLE_XET": "1"}
        yield SimpleNamespace(hub=hub, cache=cache, start=start, publish=publish, fetch=fetch)


def embedded(rig):
    task = rig.queue().submit("hello")
    return np.round(task.result(200), 4).tolist(), task.details["model_version"]


def crash(worker):
    """Kill its instances, and wait until the loss is known."""
    losses = len(worker.events("instance_lost"))
    for child in worker.children():
        if "jitney.worker.runtime" in child.cmdline():
            os.kill(child.pid, signal.SIGKILL)
    until(lambda: len(worker.events("instance_lost")) > losses)


def test_waking_and_scaling_keep_to_the_first_files_until_a_reload(rig, served):
    served.start(idle_unload_s=0.5)
    first = embedded(rig)
    served.publish()
    served.fetch()
    until(lambda: rig.figures().is_unloaded)
    served.hub.status, served.hub.requests = 504, []

    assert embedded(rig) == first
    assert rig.cli("scale", "q", "--worker", "w0", "--instances", "cpu,cpu").returncode == 0
    assert served.hub.requests == []

    served.hub.status = None
    assert rig.cli("scale", "q", "--worker", "w0", "--instances", "cpu").returncode == 0
    assert rig.cli("reload", "q").returncode == 0
    vector, version = embedded(rig)
    assert vector != first[0]
    assert version != first[1]


def test_a_crashed_instance_finds_its_files_in_the_cache_or_else_on_the_hub(rig, served):
    worker = served.start(mixed_versions="allow")
    first, revision = embedded(rig), served.hub.latest
    served.publish()
    served.hub.requests.clear()
    crash(worker)
    assert (embedded(rig), served.hub.requests) == (first, [])

    shutil.rmtree(served.cache)
    served.hub.status = 403
    crash(worker)
    until(lambda: worker.events("reload_failed"), 200)
    assert "has left the cache, and cannot be fetched" in worker.output
    served.hub.status = None
    assert embedded(rig) == first

    shutil.rmtree(served.cache)
    served.hub.revisions[revision] = {}
    crash(worker)
    assert embedded(rig)[1] != first[1]
    assert "gone from the cache and from the Hub" in worker.output
