"""What decides the GPU check: its verdicts, the isolation of its steps, and its kit."""

import os
import re
import subprocess
import sys

import numpy
import pytest

from support.rig import ROOT, is_gone
from support.servers import PROGRAM, Server
from support.waiting import until

with pytest.MonkeyPatch.context() as patch:
    # Only for these imports, since the checkout's folders have names like config and worker.
    patch.syspath_prepend(ROOT)
    from benchmarks.gpu import check, kit, report, speed_ups, testing


T4, H100 = (7, 5), (9, 0)
ALL_ON = {
    "pinned_memory": True,
    "varlen_attention": True,
    "paged_attention": True,
    "cuda_graphs": 5,
}
NEITHER = {"varlen_attention": False, "paged_attention": False, "cuda_graphs": 0}

STEPS = """
import json, os, subprocess, sys, time
step, folder = sys.argv[1:]
def find(*row):
    print(json.dumps(row), file=open(folder + "/findings", "a"), flush=True)
find("reached", step, "")
if step == "crashes":
    os.kill(os.getpid(), 9)
if step == "hangs":
    find("child", str(subprocess.Popen(["sleep", "100"]).pid), "")
    time.sleep(100)
find("verdict", step, {"wrong": "FAILED", "slow": "target missed"}[step])
"""

# The mark is not spelt the usual way, or the check would take this file for one with GPU tests.
SAMPLE_TESTS = """
import pytest
on_cuda = getattr(pytest.mark, "gpu")
@pytest.fixture
def gpu(): ...
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_cuda)])
def test_both(device): ...
def test_stand_in(gpu): assert 1 == 2
@on_cuda
@pytest.mark.hub
def test_download(): ...
def test_other(): ...
"""


def judged(handler, capability, dtype="float16", **chosen):
    path = {"embed": "packed", "generate": "paged"}[handler]
    events = [
        {"event": "speed_up_skipped", "speed_up": "varlen_attention", "reason": "no kernel"},
        {"event": f"{handler}_path_chosen", "path": path, "dtype": dtype} | chosen,
    ]
    return {one.what: one for one in speed_ups.judge(events, handler, capability, dtype)}


@pytest.mark.parametrize(
    ("handler", "capability", "dtype", "chosen", "failed"),
    [
        ("embed", H100, "float16", ALL_ON, []),
        ("embed", H100, "bfloat16", ALL_ON | NEITHER, ["varlen_attention", "cuda_graphs"]),
        ("embed", H100, "float32", ALL_ON | NEITHER, []),
        ("embed", T4, "float16", ALL_ON | NEITHER, []),
        ("embed", T4, "float16", NEITHER, ["pinned_memory"]),
        ("generate", T4, "float16", ALL_ON | NEITHER, []),
        ("generate", (8, 0), "float32", ALL_ON | NEITHER, ["paged_attention", "cuda_graphs"]),
        ("generate", None, "float32", {}, []),
        ("generate", None, "float32", {"path": "fallback"}, ["path"]),
    ],
)
def test_a_speed_up_fails_only_if_it_is_off_where_supported(
    handler, capability, dtype, chosen, failed
):
    findings = judged(handler, capability, dtype, **chosen)
    assert [what for what, one in findings.items() if one.verdict == "FAILED"] == failed


def test_a_speed_up_that_is_off_has_its_reason_and_a_silent_log_fails():
    assert judged("embed", H100)["varlen_attention"].result.endswith("supports it: no kernel")
    assert "8.0 or later (no kernel)" in judged("embed", T4)["varlen_attention"].result
    events = speed_ups.events_in('a warning\n3\n{"event": "serving"}\n{"event": "embed_pa')
    assert [one.verdict for one in speed_ups.judge(events, "embed", H100, "float16")] == ["FAILED"]


def test_a_crash_or_a_hang_costs_one_step_and_a_missed_target_none():
    limits = {"hangs": 3, "crashes": 60, "wrong": 60, "slow": 60}
    outcomes = list(check.run_steps([sys.executable, "-I", "-c", STEPS], limits, os.environ))
    assert [one.passed for one in outcomes] == [False, False, False, True]
    assert [one.findings[0].result for one in outcomes] == list(limits)
    until(lambda: is_gone(int(outcomes[0].findings[1].result)))
    text = report.render(outcomes)
    assert "check: FAILED (hangs, crashes, wrong)" in text
    assert "was stopped at its limit of 3 s" in text
    assert "was killed by signal 9" in text
    assert "| verdict | slow | target missed |" in text
    assert sum(check.STEPS.values()) < 8 * 60 - 20


@pytest.mark.parametrize(
    ("device", "outer", "seen"),
    [
        ("cuda", None, None),
        ("cuda:2", None, "2"),
        ("cuda:1", "4,GPU-ab", "GPU-ab"),
        ("cuda:2", "4,5", ""),
        ("cpu", "0", ""),
    ],
)
def test_the_steps_see_the_chosen_device_first_and_no_network(device, outer, seen):
    variables = {"JITNEY_DTYPE": "float32"} | ({"CUDA_VISIBLE_DEVICES": outer} if outer else {})
    name, environment = check.step_environment(device, variables)
    assert name == ("cpu" if device == "cpu" else "cuda:0")
    assert environment.get("CUDA_VISIBLE_DEVICES") == seen
    assert (environment["HF_HUB_OFFLINE"], "JITNEY_DTYPE" in environment) == ("1", False)


@pytest.mark.parametrize(
    ("with_twins", "rows"),
    [
        (False, ["test_both passed", "in all 1 passed, 0 failed"]),
        (
            True,
            [*["test_both passed"] * 2, "test_stand_in assert 1 == 2", "in all 2 passed, 1 failed"],
        ),
    ],
)
def test_the_gpu_tests_run_and_on_a_cpu_their_twins_too(tmp_path, with_twins, rows):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    program = (
        "import pytest; from benchmarks.gpu.testing import _Plugin\n"
        "def show(row): print('\\n@', row.what.rpartition('::')[2], row.result)\n"
        f"pytest.main([{str(tmp_path)!r}, '--rootdir={tmp_path}'], [_Plugin({with_twins}, show)])"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment)
    shown = [line[2:] for line in output.decode().splitlines() if line.startswith("@ ")]
    assert shown == ["test_download skipped: needs the model hub", *rows]


def test_the_tests_of_models_need_no_package_that_the_kit_leaves_out():
    files = testing.files_of_models()
    assert ROOT / "tests/models/embed/test_embed.py" in files
    imports = re.compile(r"^(from|import) (av|PIL|support\.media|jitney\.models\.pipeline)\b", re.M)
    assert [file.name for file in files if imports.search(file.read_text())] == []


def test_the_tests_outside_models_are_collected_without_the_extras():
    files = testing.files_elsewhere()
    assert ROOT / "tests/faults/test_instances.py" in files
    assert not {"torch", "numpy", "transformers"} & set(map(kit._name, kit.requirements()))
    program = (
        "import sys, pytest\n"
        "sys.modules.update(dict.fromkeys(['celery', 'fastapi', 'openai', 'httpx2', 'yaml']))\n"
        "sys.exit(pytest.main(['--collect-only', '-p', 'pytest_timeout', *sys.argv[1:]]))"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-P", "-c", program, *files]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def test_a_kit_of_45_mib_is_refused(tmp_path):
    with (tmp_path / "big.whl").open("wb") as file:
        file.truncate(45 * 2**20 - 1)
    assert kit.checked_size(tmp_path) == 45 * 2**20 - 1
    (tmp_path / "small.whl").write_text("x")
    with pytest.raises(SystemExit, match=r"must stay under 45; start with big\.whl"):
        kit.checked_size(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="the kit is for Linux")
def test_the_kits_redis_serves_once_moved_with_no_library_of_the_host(tmp_path, monkeypatch):
    kit.copy_redis(PROGRAM, tmp_path / "built")
    moved = (tmp_path / "built").rename(tmp_path / "moved here")
    monkeypatch.setattr("support.servers.PROGRAM", moved / "bin/redis-server")
    server = Server(tmp_path)
    try:
        assert server.redis.eval("return 6 * 7", 0) == 42
        with open(f"/proc/{server.process.pid}/maps") as maps:
            libraries = [line for line in maps if ".so" in line]
    finally:
        server.kill()
    assert libraries
    assert all(str(moved) in line for line in libraries)


@pytest.fixture(scope="module")
def modules():
    """These import torch, which the other tests do without."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        from benchmarks.gpu import outputs
        from benchmarks.models import baselines, random_models
    return outputs, random_models, baselines


def test_vectors_that_are_all_alike_must_still_match_their_own_texts(modules):
    judge = modules[0].judge_vectors
    plain = 1 + 0.02 * numpy.random.default_rng(0).normal(size=(8, 64))
    assert judge([plain, plain + 1e-4], plain, "float16").verdict == "ok"
    assert judge([plain + 1e-4], plain, "float32").verdict == "FAILED"
    assert judge([plain, plain[::-1]], plain, "bfloat16").verdict == "FAILED"
    assert judge([plain * numpy.nan], plain, "float16").verdict == "FAILED"


def test_tokens_may_differ_by_rounding_but_not_by_context(modules, tmp_path):
    outputs, random_models, baselines = modules
    model = random_models.generator(tmp_path, "tiny")
    exact, half = (
        baselines.Baselines(baselines.Setup(model, dtype=d)) for d in ("float32", "float16")
    )
    requests = baselines.workload(16, shared_prefix=False)
    prompts, limits = ([one[key] for one in requests] for key in ("prompt", "max_tokens"))
    texts = exact.static(requests)

    def verdict(*columns):
        answers = zip(*columns, strict=True)
        return outputs.judge_texts(answers, half.model, half.tokenizer, "float16").verdict

    assert verdict(prompts, limits, texts) == "ok"
    assert verdict([one.split(None, 1)[1] for one in prompts], limits, texts) == "FAILED"
    assert verdict(prompts, limits, [text.rpartition(" ")[0] for text in texts]) == "FAILED"
    assert verdict(prompts, [limit - 1 for limit in limits], texts) == "FAILED"
