"""The cache, with real workers. tests/broker/test_cache.py has its rules one by one."""

import json
import random

import pytest

from jitney import TaskCancelled
from support.scraping import metric
from support.servers import free_port
from support.waiting import until

MODELLED = "q=support.handlers:Modelled"
SAYS = "def say(inputs): return [{!r}] * len(inputs)"


def ask(queue, value="a", **options):
    task = queue.submit(value, **options)
    return task.result(60), task.details["cached"]


def test_100000_rows_with_1000_values_make_1000_runs_over_three_workers(rig):
    for _ in range(3):
        rig.worker(cache_ttl_s=600, option="batch_s=0.005")
    rows = [f"v{number % 1000}" for number in range(100_000)]
    random.Random(1).shuffle(rows)
    assert list(rig.queue().map(rows)) == [row.upper() for row in rows]
    assert sorted(rig.seen()) == sorted(set(rows))
    rig.assert_drained()


def test_hits_show_in_details_status_usage_and_the_metrics(rig):
    port, queue = free_port(), rig.queue()
    rig.worker(cache_ttl_s=600, metrics_port=port)
    assert [ask(queue) for _ in range(3)] == [("A", False), ("A", True), ("A", True)]
    cache = json.loads(rig.cli("status", "--json").stdout)["queues"]["q"]["cache"]
    assert cache.pop("bytes") == metric(port, "queue_cache_bytes") > 0
    assert cache == {"hits": 2, "sharing": 0, "max_bytes": 2**28, "ttl_s": 600}
    assert "2 hits, 0 waiting for an equal task" in rig.cli("status").stdout
    usage = json.loads(rig.cli("usage", "--json").stdout)
    assert (usage["tasks"], usage["cached"]) == (3, 2)
    until(lambda: metric(port, "cache_hits_total") == 2)
    assert metric(port, "tasks_total", status="ok") == 3


def test_plain_xadd_is_answered_from_the_cache(rig):
    rig.worker(cache_ttl_s=600)
    for _ in range(2):
        rig.xadd(input='"a"')
    results = rig.results(2)
    assert [(one["output"], one.get("cached")) for one in results] == [
        ('"A"', None),
        ('"A"', "true"),
    ]


def test_a_hit_loads_no_model(rig):
    rig.worker(cache_ttl_s=600, idle_unload_s=0.1)
    queue = rig.queue()
    ask(queue)
    until(lambda: rig.figures().is_unloaded)
    loads = rig.journal("loads")
    assert [task.result(60) for task in queue.submit_many(["a"] * 3000)] == ["A"] * 3000
    assert (rig.journal("loads"), rig.figures().is_unloaded) == (loads, True)


def test_the_others_get_their_result_if_the_running_task_is_cancelled(rig):
    rig.worker(cache_ttl_s=600)
    queue = rig.queue()
    first = rig.block(queue)
    others = queue.submit_many(["gate:a"] * 3)
    first.cancel()
    rig.open()
    assert [task.result(60) for task in others] == ["GATE:A"] * 3
    with pytest.raises(TaskCancelled):
        first.result(60)


@pytest.mark.parametrize("version", [{}, {"model_version": "v1"}], ids=str)
def test_a_reload_with_no_version_empties_the_cache(rig, version):
    (rig.folder / "mine.py").write_text(SAYS.format("old"))
    rig.worker("q=mine:say", cache_ttl_s=600, **version)
    queue = rig.queue()
    assert [ask(queue), ask(queue)] == [("old", False), ("old", True)]
    (rig.folder / "mine.py").write_text(SAYS.format("newer"))
    assert rig.cli("reload", "q").returncode == 0
    assert [ask(queue), ask(queue)] == [("newer", False), ("newer", True)]


@pytest.mark.parametrize("mixed_versions", ["allow", "refuse"])
def test_a_run_that_spans_a_reload_answers_nobody_after_it(rig, mixed_versions):
    rig.worker(MODELLED, cache_ttl_s=600, model="old", mixed_versions=mixed_versions)
    queue = rig.queue()
    first = rig.block(queue)
    rig.admin().reload(model="new")
    until(lambda: rig.admin().reload_progress().state == "switching")
    rig.open()
    assert first.result(60) == "old"
    until(lambda: rig.admin().reload_progress().state == "done")
    assert ask(queue, "gate:a") == ("new", False)


def test_a_change_of_source_empties_the_cache_whatever_the_version(rig):
    (rig.folder / "mine.py").write_text(SAYS.format("old"))
    worker = rig.worker("q=mine:say", cache_ttl_s=600, reload=True, model_version="v1")
    queue = rig.queue()
    until(lambda: worker.events("watching_source"))
    rig.await_delivery()
    assert ask(queue) == ("old", False)
    (rig.folder / "mine.py").write_text(SAYS.format("newer"))
    until(lambda: worker.events("source_reloaded"))
    rig.await_heartbeat()
    assert ask(queue) == ("newer", False)


@pytest.mark.parametrize(
    ("before", "after", "answer"),
    [
        ({}, {}, ("m", False)),
        ({"model_version": "v1"}, {"model_version": "v1"}, ("m", True)),
        ({"model_version": "v1"}, {"model_version": "v2"}, ("m", False)),
        ({"model_version": "v1"}, {"model_version": "v1", "model": "n"}, ("n", False)),
    ],
    ids=["no version", "the same version", "another version", "another argument"],
)
def test_results_outlast_their_worker_only_for_the_same_version(rig, before, after, answer):
    worker, queue = rig.worker(MODELLED, cache_ttl_s=600, **before), rig.queue()
    ask(queue)
    worker.stop()
    rig.worker(MODELLED, cache_ttl_s=600, **after)
    assert ask(queue) == answer
