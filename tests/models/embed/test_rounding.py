"""`embed` with its linear layers in bfloat16 or int8, on a CPU."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.modules import Pooling
from structlog.testing import capture_logs

from jitney.cli.sample import sentences
from jitney.models import int8, linears
from jitney.models.embed import Embed, on_cpu
from jitney.models.precision import cpu_has_bfloat16

TEXTS = sentences(48)
SHORT = [text[:60] for text in TEXTS]
needs_bfloat16 = pytest.mark.skipif(not cpu_has_bfloat16(), reason="the CPU lacks bfloat16")
BFLOAT16 = pytest.param("bfloat16", marks=needs_bfloat16)


@pytest.fixture(scope="module")
def exact():
    return Embed()(TEXTS)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("dtype", "least"), [("int8", 0.99), pytest.param("bfloat16", 0.9999, marks=needs_bfloat16)]
)
def test_the_default_models_vectors_stay_close_to_float32(exact, dtype, least):
    vectors = Embed(dtype=dtype)(TEXTS)
    assert (vectors * exact).sum(axis=1).min() >= least
    assert np.abs(vectors - exact).max() > 1e-4


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "camembert", "electra"])
def test_a_fused_layer_computes_what_the_models_own_does(tiny, monkeypatch, kind):
    widths = []

    def unrounded(weight, bias):
        widths.append(len(weight))
        return linears.packed(weight, bias)

    monkeypatch.setattr(int8, "for_encoders", unrounded)
    vectors = Embed(model=tiny(kind), dtype="int8")(SHORT)
    np.testing.assert_allclose(vectors, Embed(model=tiny(kind))(SHORT), atol=1e-5)
    assert widths.count(3 * vectors.shape[1]) == 2


@pytest.mark.parametrize("count", [2, 3])
def test_texts_that_are_shared_among_streams_keep_their_vectors(tiny, threads, count):
    threads(count)
    embed, names = Embed(model=tiny(), dtype="int8", pass_tokens=10**4), set()
    alone = np.concatenate([embed([text]) for text in SHORT])
    note = torch.nn.modules.module.register_module_forward_pre_hook
    with note(lambda *_: names.add((threading.current_thread().name[:6], torch.get_num_threads()))):
        np.testing.assert_allclose(embed(SHORT), alone, atol=1e-5)
    assert names == {("stream", 1)}


def test_streams_leave_other_threads_all_their_cores(tiny, threads):
    threads(2)
    Embed(model=tiny(), dtype="int8")
    with ThreadPoolExecutor() as later:
        assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (2, 2)


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
@pytest.mark.parametrize("dtype", ["int8", BFLOAT16])
def test_rounded_layers_keep_no_weights_in_float32(tiny, kind, dtype):
    layers = Embed(model=tiny(kind), dtype=dtype)._model.transformers_model.encoder.layer
    matrices = [weight for weight in layers.parameters() if weight.dim() == 2]
    assert {weight.untyped_storage().nbytes() for weight in matrices} == {4}


def test_a_model_that_reads_a_layers_weight_keeps_it(tiny, monkeypatch):
    def forward(self, features):
        return {"sentence_embedding": features["sentence_embedding"] @ self.linear.weight.T}

    monkeypatch.setattr(Dense, "forward", forward)
    folder = tiny(after=[Pooling(32), Dense(32, 8)])
    expected = Embed(model=folder)(SHORT)
    np.testing.assert_allclose(Embed(model=folder, dtype="int8")(SHORT), expected, atol=0.1)


def test_bfloat16_becomes_float32_with_a_warning_where_the_cpu_lacks_it(tiny, monkeypatch):
    monkeypatch.setattr(on_cpu, "cpu_has_bfloat16", lambda: False)
    with capture_logs() as logs:
        embed = Embed(model=tiny(), dtype="bfloat16")
    assert [(log["event"], log["log_level"], log["dtype"]) for log in logs] == [
        ("dtype_replaced", "warning", "float32"),
        ("embed_path_chosen", "info", "float32"),
    ]
    np.testing.assert_array_equal(embed(SHORT), Embed(model=tiny())(SHORT))


def test_a_cpu_that_onednn_takes_for_avx2_lacks_bfloat16():
    program = "from jitney.models.precision import cpu_has_bfloat16 as has; assert not has()"
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
