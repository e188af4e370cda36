import os
import signal
import time
from fnmatch import fnmatch
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest.register_assert_rewrite("support")

# Test processes share the cores, and torch's spinning threads would only slow each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test's spans may go to a collector that the machine names.
for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]
# The programs that make has fetched, so that pytest finds them when it is run by hand.
_TOOLS = [
    Path(__file__).parent.parent / f".tools/{one}/bin"
    for one in ("redis", "compose", "llama", "rclone")
]
os.environ["PATH"] += "".join(f"{os.pathsep}{folder}" for folder in _TOOLS)
_FIRST_VARIABLES = dict(os.environ)

# The rig takes the variables as they are now to be the usual ones.
from support import shared_servers  # noqa: E402
from support.rig import Rig, launcher  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Even so, it would draw constants from whichever of our modules the earlier tests have imported.
providers.is_local_module_file = lambda _: False

_SLOW = (
    "test_packaging",
    "real_models",
    "test_embed",
    "test_examples",
    "test_generation",
    "test_deployment",
)

_LONG_TESTS = {
    "model": [
        "tests/models/*",
        "*real_models.py::*",
        "tests/worker/test_generation.py::*",
        "tests/gateway/inference/test_generate_chats.py::*",
        "tests/gateway/inference/test_long_inputs.py::*",
        "tests/test_examples.py::*",
        "tests/test_example_limits.py::*",
        "tests/benchmarks/test_gpu_check.py::test_vectors_*",
        "tests/benchmarks/test_gpu_check.py::test_tokens_*",
    ],
    "storm": ["tests/faults/test_storm.py::*", "tests/faults/test_server_trouble.py::*"],
    "failover": [
        "tests/faults/test_topologies.py::*failover*",
        "tests/faults/test_topologies.py::test_a_primary_that_becomes_a_replica*",
        "tests/faults/test_topologies.py::test_a_stage_on_another_node*",
    ],
    "install": [
        "tests/test_packaging.py::*",
        "tests/test_release.py::*",
        "tests/monitoring/test_deployment.py::test_each_service_runs*",
    ],
}
"""By marker, the tests that `make test-quick` leaves out. A test may also be marked by hand."""


def pytest_configure(config):
    for marker in _LONG_TESTS:
        config.addinivalue_line("markers", f"{marker}: a long test, which test-quick leaves out")


def pytest_itemcollected(item):
    for marker, patterns in _LONG_TESTS.items():
        if any(fnmatch(item.nodeid, pattern) for pattern in patterns):
            item.add_marker(marker)


def pytest_unconfigure():
    launcher.close()
    shared_servers.stop_all()


@pytest.fixture(scope="module", autouse=True)
def _no_leftover_variables():
    """Libraries set variables as they load, which the processes of later files would inherit."""
    for name in os.environ.keys() - _FIRST_VARIABLES.keys():
        if not name.startswith("PYTEST_"):
            del os.environ[name]
    os.environ.update(_FIRST_VARIABLES)


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.upper().startswith("JITNEY_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def within_one_day():
    """For a file whose tests count usage by the day: just before midnight in UTC, it waits."""
    if (left_s := -time.time() % 86_400) < 180:
        time.sleep(left_s + 1)


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.close()


def pytest_collection_modifyitems(items):
    """Files that load models go first, so that the run does not end on one busy process."""
    items.sort(key=lambda item: not any(word in item.path.name for word in _SLOW))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (rig := item.funcargs.get("rig")):
        report.sections += [(f"log of {w.name}", w.output[-4000:]) for w in rig.workers[-6:]]
    return report
