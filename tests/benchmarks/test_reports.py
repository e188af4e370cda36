"""How the benchmarks are chosen and run, and how their figures reach a report and the docs."""

import subprocess
import sys

import pytest

from support.rig import ROOT

with pytest.MonkeyPatch.context() as patch:
    # Only for these imports, since the checkout's folders have names like config and worker.
    patch.syspath_prepend(ROOT)
    from benchmarks import catalogue
    from benchmarks.figures import Figure, Target, percentile, spread
    from benchmarks.peers.contenders import CONTENDERS
    from benchmarks.report import page, plots, results

_PAGE = """The CPU is an old one,
on two lines.

| | jitney | ratio |
|---|---|---|
| rows | 1 rows/s † | 9.00 † |
| chains | 2 rows/s | 8.00 |

| | embeddings, texts/s | a server |
|---|---|---|
| mosec | not taken | yes |
"""


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_percentile_is_a_value_that_occurred():
    values = list(range(200, 0, -1))
    assert [percentile(values, percent) for percent in (50, 99, 100)] == [100, 198, 200]
    assert percentile([7], 99) == 7


def test_a_spread_is_the_median_and_the_range():
    assert spread([9000, 1000, 2000]) == "2,000 (1,000 to 9,000)"
    assert spread([1.234], unit="ms") == "1.23 ms"


@pytest.mark.parametrize(
    ("target", "baseline", "missed"),
    [
        (Target(2), [], False),
        (Target(2.1), [], True),
        (Target(most=2), [], False),
        (Target(most=2, always=True), [], True),
        (Target(2), [2, 2, 2], True),
        (Target(0.9, 1.1), [2, 2, 2], False),
    ],
)
def test_a_target_judges_the_median_of_the_ratios_or_else_of_the_values(target, baseline, missed):
    assert Figure("rows", [1, 2, 9], "", baseline, target).missed == missed


def test_a_group_is_asked_for_a_name_first():
    assert catalogue.choose(["noop", "idle"], "peers") == ["peers-noop", "idle"]
    assert catalogue.choose(["noop"], None) == ["noop"]


def test_no_benchmark_has_a_contenders_name():
    assert catalogue.BENCHMARKS.keys().isdisjoint(CONTENDERS)


def test_every_benchmark_for_a_cpu_can_be_imported_and_states_its_method():
    listed = benchmarks("--list")
    assert listed.returncode == 0, listed.stderr
    assert all(f"\n{name} " in f"\n{listed.stdout}" for name in catalogue.choose([], None))


def test_a_benchmark_that_fails_does_not_stop_the_next(tmp_path):
    file = tmp_path / "run.json"
    ran = benchmarks("idle", "http", "--peers-python", tmp_path / "none", "--output", file)
    assert ran.returncode == 1
    failures = {name: result.failure for name, result in results.read(file).items()}
    assert list(failures) == ["idle", "http"]
    assert all("make bench-peers installs the peers" in one for one in failures.values())


def test_a_benchmark_is_ended_at_its_time_limit():
    assert "noop FAILED: it ran out of time" in benchmarks("noop", "--limit-s", 0).stdout


def test_a_runs_file_keeps_the_latest_result_of_each_benchmark(tmp_path):
    figure = Figure("rows", [2.0], "rows/s", [1.0], Target(3))
    for name, figures in ("noop", []), ("idle", []), ("noop", [figure]):
        results.save(tmp_path / "run.json", name, results.Result("a machine", figures=figures))
    saved = results.read(tmp_path / "run.json")
    assert results.troubles(saved) == ["- noop MISSED at least 3: rows is 2.00"]
    assert list(saved) == ["noop", "idle"]


def test_a_page_gets_the_figures_that_its_rows_name_and_keeps_the_rest():
    figures = [
        Figure("rows", [4000, 6000, 5000], "rows/s", [2000, 2000, 2000]),
        Figure("embeddings", [99], "texts/s", who="mosec"),
    ]
    filled, unfilled = page.fill(_PAGE, figures, "The CPU is new.")
    assert unfilled == ["chains"]
    assert filled == (
        _PAGE.replace("an old one,\non two lines", "new")
        .replace("1 rows/s † | 9.00 †", "5,000 rows/s | 2.50 (2.00 to 3.00)")
        .replace("not taken", "99")
    )


def test_a_page_that_gets_no_figure_keeps_its_machine():
    assert page.fill(_PAGE, [], "The CPU is new.")[0] == _PAGE


def test_a_picture_is_drawn_only_if_all_of_its_panels_have_figures(tmp_path):
    measures = *plots.PICTURES["peers.png"], plots.PICTURES["ways.png"][0]
    plots.draw([Figure(what, [1.0], "ms", who="jitney") for what in measures], tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["peers.png"]
