"""The check's steps that run tests: the `gpu` tests, or on a CPU, their twins.

A twin is a test that uses the `gpu` fixture, which stands in for the CUDA kernels, or another case
of a test function that has a `gpu` case.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from ..machine import ROOT
from .report import Finding

_MODEL_TESTS = ROOT / "tests/models"
_TEST_LIMIT_S = 90


def run(of_models: bool, device: str, record: Callable[[Finding], None]) -> int:
    """Run the tests under tests/models, or else those elsewhere. Returns pytest's status."""
    # The host's own plug-ins may be of any age.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    flags = ["-v", "-p", "pytest_timeout", "-p", "no:cacheprovider", f"--timeout={_TEST_LIMIT_S}"]
    flags += ["--continue-on-collection-errors", "--tb=short"]
    paths = files_of_models() if of_models else files_elsewhere()
    return int(pytest.main([*flags, *map(str, paths)], [_Plugin(device == "cpu", record)]))


def files_of_models() -> list[Path]:
    """Those that name the `gpu` marker or fixture. Others import packages that the kit lacks."""
    files = sorted(_MODEL_TESTS.rglob("test_*.py"))
    return [file for file in files if re.search(r"\bgpu\b", file.read_text())]


def files_elsewhere() -> list[Path]:
    """Files are chosen by their text, since others import packages that the host may lack."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    others = (file for file in files if not file.is_relative_to(_MODEL_TESTS))
    return [file for file in others if "pytest.mark.gpu" in file.read_text()]


def choose(items: Sequence[pytest.Item], with_twins: bool) -> list[pytest.Item]:
    marked = {item.nodeid for item in items if item.get_closest_marker("gpu")}
    functions = set(map(_function, marked))

    def is_twin(item: pytest.Item) -> bool:
        return _function(item.nodeid) in functions or "gpu" in getattr(item, "fixturenames", ())

    return [item for item in items if item.nodeid in marked or (with_twins and is_twin(item))]


def _function(nodeid: str) -> str:
    return nodeid.partition("[")[0]


class _Plugin:
    """Tells pytest which tests to run, and records how each one went."""

    def __init__(self, with_twins: bool, record: Callable[[Finding], None]) -> None:
        self._with_twins = with_twins
        self._record = record
        self._passed = 0

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        chosen, items[:] = choose(items, self._with_twins), []
        for item in chosen:
            if item.get_closest_marker("hub"):
                self._record(Finding(_function(item.nodeid), "skipped: needs the model hub"))
            else:
                items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._record_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._record_failure(report)
        elif isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            self._record(Finding(_function(report.nodeid), f"skipped: {reason}"))
        elif report.when == "call" and report.passed:
            self._passed += 1
            self._record(Finding(_function(report.nodeid), "passed", "ok"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # pytest takes a run that skipped every test for a success.
        good = self._passed and not session.testsfailed
        counts = f"{self._passed} passed, {session.testsfailed} failed"
        self._record(Finding("in all", counts, "ok" if good else "FAILED"))

    def _record_failure(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        errors = [line[1:] for line in report.longreprtext.splitlines() if line.startswith("E ")]
        self._record(Finding(report.nodeid, (errors or ["failed"])[0].strip()[:300], "FAILED"))
