"""The alert rules and KEDA's query, run by promtool on made-up series."""

import subprocess

import pytest
import yaml

from support.programs import needs
from support.rig import ROOT

RULES = ROOT / "deploy/alerts.yml"


def check(folder, series, expected):
    """Each series has a sample a minute. Each expression is evaluated after half an hour."""
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'jitney_{name}{{queue="{queue}",job="{job}"}}', "values": values}
            for queue, own in series.items()
            for name, values in own.items()
            for job in ("worker", "exporter")
        ],
        "promql_expr_test": [
            {
                "expr": expression,
                "eval_time": "30m",
                "exp_samples": [{"labels": one, "value": value} for one, value in samples.items()],
            }
            for expression, samples in expected.items()
        ],
    }
    file = folder / "rules_test.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else ""


def firing(alert, *queues):
    expression = f'count by (queue) (ALERTS{{alertname="{alert}",alertstate="firing"}})'
    return {expression: {f'{{queue="{queue}"}}': 1 for queue in queues}}


@needs("promtool")
def test_a_paused_queue_sets_off_no_alert_and_does_not_scale_up(tmp_path):
    stuck = {"queue_waiting": "9000x30", "queue_running": "3x30", "queue_instances": "0x30"}
    stuck["queue_oldest_wait_seconds"] = "400+60x30"
    series = {
        "stuck": stuck | {"queue_paused": "0x30"},
        "paused": stuck | {"queue_paused": "1x30"},
        "released": stuck,
    }
    *_, scaler = yaml.safe_load_all((ROOT / "deploy/kubernetes/jitney.yml").read_text())
    query = scaler["spec"]["triggers"][0]["metadata"]["query"]
    loads = {"stuck": 9003, "paused": 3, "released": 9003}
    expected = {query.replace("embed", queue): {"{}": load} for queue, load in loads.items()}
    for alert in ("JitneyQueueIsSlow", "JitneyQueueHasNoInstance"):
        expected |= firing(alert, "stuck", "released")
    assert check(tmp_path, series, expected) == ""


@needs("promtool")
def test_an_alert_fires_for_a_queue_that_stays_held_and_is_not_paused(tmp_path):
    series = {
        "held": {"queue_held_workers": "0x15 1x14", "queue_paused": "0x30"},
        "restarting": {"queue_held_workers": "0x25 1x4"},
        "resumed": {"queue_held_workers": "2x25 0x4"},
        "paused": {"queue_held_workers": "1x30", "queue_paused": "1x30"},
    }
    assert check(tmp_path, series, firing("JitneyQueueIsHeld", "held")) == ""


@needs("promtool")
def test_a_batch_runs_too_long_after_two_minutes_and_ten_times_the_mean(tmp_path):
    def queue(longest_s, mean_s=None):
        runs = {"run_seconds_sum": f"0+{mean_s}x30", "run_seconds_count": "0+1x30"}
        return {"queue_longest_batch_seconds": f"{longest_s}x30"} | (runs if mean_s else {})

    series = {
        "hung": queue(130, mean_s=1),
        "hiccup": queue(100, mean_s=1),
        "slow-model": queue(400, mean_s=50),
        "slow-model-hung": queue(550, mean_s=50),
        "first-batch": queue(130) | {"run_seconds_sum": "0x30", "run_seconds_count": "0x30"},
        "exporter-only": queue(130),
    }
    hung = ("hung", "slow-model-hung", "first-batch", "exporter-only")
    assert check(tmp_path, series, firing("JitneyBatchRunsTooLong", *hung)) == ""


@needs("promtool")
@pytest.mark.parametrize(("samples", "firing_now"), [("1x25 stale", {"{}": 1}), ("1x30", {})])
def test_an_alert_fires_when_the_workers_and_the_exporter_all_die(tmp_path, samples, firing_now):
    expected = {'count(ALERTS{alertstate="firing",severity="critical"})': firing_now}
    assert check(tmp_path, {"q": {"queue_readable": samples}}, expected) == ""


@needs("promtool")
def test_ordinary_dead_letters_set_off_an_alert_only_when_some_are_dropped(tmp_path):
    def queue(dead, ordinary, dropped):
        counts = {"queue_dead": f"{dead}x30", "queue_dead_ordinary": f"{ordinary}x30"}
        return counts | {"queue_dead_dropped_total": dropped}

    series = {
        "ordinary": queue(50, 50, "0x30"),
        "crashed": queue(51, 50, "0x30"),
        "dropping": queue(50, 50, "0+1x30"),
        "has-dropped": queue(50, 50, "0x5 9x24"),
    }
    expected = firing("JitneyHasDeadLetters", "crashed")
    assert check(tmp_path, series, expected | firing("JitneyDropsDeadLetters", "dropping")) == ""
