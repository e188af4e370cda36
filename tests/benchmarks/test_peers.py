"""The parts of the peer comparison that decide whether its figures can be believed."""

import asyncio
import itertools
import statistics
import sys
import time
from collections import Counter
from contextlib import nullcontext
from multiprocessing import Pipe
from pathlib import Path

import numpy
import pytest

from support.rig import ROOT

with pytest.MonkeyPatch.context() as patch:
    # Only for these imports, since the checkout's folders have names like config and worker.
    patch.syspath_prepend(ROOT)
    from benchmarks.harness import Run, WrongOutputs
    from benchmarks.peers import engines, judges, turns
    from benchmarks.peers.clients import poisson
    from benchmarks.peers.runner import Runner


def test_a_target_takes_the_best_of_each_side_and_compares_round_by_round():
    rates = {"jitney": [40, 80, 20], "jitney-int8": [9, 9, 99], "celery": [1, 2, 1]}
    rates["mosec"] = [10, 50, 12.5]
    ours, rivals = ["jitney", "jitney-int8"], ["celery", "mosec", "dramatiq"]
    (figure,) = turns.best_against("no-op", rates, "tasks/s", ours, rivals, 2)
    assert (figure.ratios, figure.missed) == ([4, 1.6, 1.6], True)
    assert figure.note == "jitney against mosec"


def test_a_target_whose_rival_did_not_run_has_no_figure():
    assert not [*turns.best_against("no-op", {"jitney": [1]}, "", ["jitney"], ["mosec"], 2)]


@pytest.mark.parametrize("has_it", [True, False])
def test_bfloat16_runs_only_on_a_cpu_that_has_it(monkeypatch, has_it):
    monkeypatch.setattr(turns, "has_bfloat16", lambda: has_it)
    assert turns.chosen(Run(), ["jitney-bfloat16"]) == ["jitney-bfloat16"] * has_it


@pytest.mark.parametrize("outputs", [["a", "x"], ["b", "a"], ["a"], ["a", "b", "b"]])
def test_a_wrong_output_ends_the_run(outputs, tmp_path):
    ours, theirs = Pipe()
    with ours, theirs:
        runner = Runner("celery", 0, ours, tmp_path / "log")
        theirs.send((["a", "b"], 1.5))
        assert runner.time(judges.echoed, "map", ["a", "b"]) == 1.5
        theirs.send((outputs, 1.5))
        with pytest.raises(WrongOutputs, match="wrong outputs from celery"):
            runner.time(judges.echoed, "map", ["a", "b"])


def test_a_vector_must_be_close_to_its_own_texts():
    a, b = numpy.eye(2, dtype="float32")

    def passes(*outputs):
        return judges.embedded({"a": a.tobytes(), "b": b.tobytes()}, 1e-3, ["a", "b"], outputs)

    assert passes(a + 1e-5, b.tobytes())
    for wrong in [(b, a), (a,), (a, b * 1.01), (a, b[:1]), (a, b * numpy.nan), (a, None)]:
        assert not passes(*wrong)


def test_arrivals_are_seeded_and_their_gaps_exponential():
    offsets = poisson.offsets(2000, 5, seed=1)
    assert offsets == poisson.offsets(2000, 5, seed=1) != poisson.offsets(2000, 5, seed=2)
    gaps = [later - earlier for earlier, later in itertools.pairwise(offsets)]
    assert statistics.fmean(gaps) == pytest.approx(1 / 2000, rel=0.01)
    assert statistics.pstdev(gaps) == pytest.approx(1 / 2000, rel=0.05)


def in_threads(offsets, inputs, send):
    return poisson.drive(offsets, inputs, lambda due: map(send, due), lambda output: output)


def in_a_loop(offsets, inputs, send):
    async def call(value):
        return send(value)

    return asyncio.run(poisson.drive_async(offsets, inputs, call))


@pytest.mark.parametrize("drive", [in_threads, in_a_loop])
def test_a_task_that_is_sent_late_pays_for_it_and_none_is_sent_early(drive):
    def send(value):
        time.sleep(0.1 if value == "stalls" else 0)
        return value

    inputs = ["stalls", "is held up", "is on time"]
    outputs, latencies = drive([0, 0.02, 0.15], inputs, send)
    assert outputs == inputs
    assert latencies[1] >= 0.08
    assert latencies[2] >= 0


def test_tasks_are_sent_without_waiting_for_answers():
    async def run():
        all_sent = asyncio.Barrier(3)
        driving = poisson.drive_async([0, 0.01, 0.02], "abc", lambda _: all_sent.wait())
        return await asyncio.wait_for(driving, 10)

    assert asyncio.run(run()).latencies[0] >= 0.02


def test_a_failed_send_is_raised_and_not_waited_for():
    with pytest.raises(ZeroDivisionError):
        in_threads([0, 0], [1, 0], lambda value: 1 / value)


def test_peers_run_the_same_model_libraries_as_jitney():
    def pins(file):
        names = ("sentence-transformers==", "tokenizers==", "torch==", "transformers==")
        return {line for line in (ROOT / file).read_text().splitlines() if line.startswith(names)}

    assert pins("benchmarks/peers/requirements.txt") == pins("requirements.txt")


@pytest.mark.parametrize("workload", [engines.embeddings, engines.generation])
def test_an_engines_workload_is_left_out_if_none_of_its_contenders_was_chosen(workload):
    assert list(workload(Run(contenders=["mosec"]))) == []


def test_generators_are_all_warmed_up_alike_and_judged_by_a_float32_reference(monkeypatch):
    asked = []

    class Generator(Runner):
        turn = nullcontext

        def ask(self, way, inputs):
            asked.append((self.name, way, len(inputs)))
            text = "the rounded text" if self.name.endswith("int8") else "the exact text"
            timing = [1.0] * len(inputs) if way == "call" else 1.0
            return [{"text": text, "output_tokens": 3}] * len(inputs), timing

    monkeypatch.setattr(turns, "running", lambda name, *_: nullcontext(Generator(name, 0, 0, 0)))
    run = Run(contenders=["jitney-int8", "llama.cpp"], rounds=1, peers_python=Path(sys.executable))
    alone = {one.who: one.values for one in engines.generation(run) if one.what == "one at a time"}
    assert alone == {name: [3] for name in ("jitney", "jitney, int8", "llama.cpp")}
    assert len({Counter(asked)[name, "map", 16] for name in ("jitney", *run.contenders)}) == 1
