"""A setting with no effect is refused by name, unless it may be meant for another queue."""

from pathlib import Path

import pytest

from jitney import testing
from jitney.base.errors import StartError
from jitney.config import ConfigError, load_worker
from jitney.worker.runtime.in_process import run_in_process

each_setting = pytest.mark.parametrize(
    ("setting", "value", "use"),
    [
        ("dtype", '"float16"', "built-in models"),
        ("max_num_tokens", "64", "generate"),
        ("capacity_policy", '"static_batch"', "generate"),
        ("enable_block_reuse", "false", "generate"),
        ("enable_prefix_aware_scheduling", "true", "generate"),
        ("tokens_per_block", "8", "generate"),
        ("max_cache_tokens", "64", "generate"),
        ("hook_threads", "2", "preprocess"),
    ],
)
MODULE = """
def echo(inputs):
    return inputs

same = echo

class Named:
    def __init__(self, model):
        self.model = model

    def __call__(self, inputs):
        return [self.model] * len(inputs)
"""


def echo(inputs):
    return inputs


@each_setting
def test_a_setting_in_the_table_of_a_queue_that_cannot_use_it_is_refused(setting, value, use):
    table = f'[queues.generate]\n[queues.own]\nhandler = "m:own"\n{setting} = {value}'
    Path("jitney.toml").write_text(table)
    message = rf"^jitney.toml \[queues.own\]: {setting} has no effect on m:own, .* only for {use}"
    with pytest.raises(ConfigError, match=message):
        load_worker([], {})


@each_setting
def test_a_flag_that_no_queue_can_use_is_refused(setting, value, use):
    message = f"^the command line: {setting} has no effect on m:own or proxy, .* only for {use}"
    with pytest.raises(ConfigError, match=message):
        load_worker(["m:own", "proxy"], {setting: value.strip('"')})


def test_a_flag_passes_if_one_queue_can_use_it():
    Path("jitney.toml").write_text('[queues.own]\npreprocess = "m:pre"')
    flags = {"dtype": "float16", "max_cache_tokens": "64", "hook_threads": "2"}
    queues = load_worker(["m:own", "generate"], flags).queues
    assert (queues["generate"].max_cache_tokens, queues["own"].hook_threads) == (64, 2)


def test_what_other_workers_may_share_passes(monkeypatch, recwarn):
    Path("jitney.toml").write_text("max_cache_tokens = 64\noptions = {k = 1}")
    Path(".env").write_text("JITNEY_HOOK_THREADS=2\nJITNEY_MODEL=m")
    monkeypatch.setenv("JITNEY_DTYPE", "float16")
    assert (testing.run(echo, [1]), recwarn.list) == ([1], [])


def test_a_table_for_another_queue_or_handler_passes():
    table = '[queues.echo]\nhandler = "embed"\ndtype = "int8"\nmodel = "m"\n'
    Path("jitney.toml").write_text(table + "[queues.proxy]\nhook_threads = 2")
    assert testing.run(echo, [1]) == [1]


def test_a_function_refuses_the_arguments_in_its_table(monkeypatch):
    Path("jitney.toml").write_text("[queues.echo]\noptions = {top_k = 3}")
    monkeypatch.setenv("JITNEY_MODEL", "m")
    with pytest.raises(StartError, match="is not a class, so it cannot take the option top_k;"):
        testing.run(echo, [1])


def test_a_function_that_is_served_for_a_test_refuses_a_model():
    with pytest.raises(StartError, match="cannot take model;"), testing.serve(echo, model="m"):
        pass


def test_a_worker_of_functions_stops_at_a_model(rig):
    (rig.folder / "mine.py").write_text(MODULE)
    ended = rig.cli("worker", "mine:echo", "mine:same", "--instances", "cpu", "--model", "m")
    assert ended.returncode
    assert " is not a class, so it cannot take model;" in ended.stderr.splitlines()[-1]


def test_a_function_leaves_a_flag_to_a_handler_that_it_may_not_import():
    queue = load_worker(["builtins:sorted", "unknown:Model"], {"model": "m"}).queues["sorted"]
    assert run_in_process(queue, [b"\x01"]) == [b"\x01"]


def test_a_function_leaves_a_flag_to_a_class_but_refuses_a_reload_with_a_model(rig):
    (rig.folder / "mine.py").write_text(MODULE)
    worker = rig.worker("a=mine:echo", "b=mine:Named", model="m")
    assert [rig.queue(name).submit(1).result(60) for name in "ab"] == [1, "m"]
    assert not worker.events("handler_warning")

    reload = rig.cli("reload", "a", "--model", "new")
    assert (reload.returncode, "cannot take model;" in reload.stdout + reload.stderr) == (1, True)


def test_a_latency_target_that_the_wait_timeout_would_break_is_refused():
    with pytest.raises(ConfigError, match="batch_wait_timeout_ms must be below latency_target_ms"):
        load_worker(["m:own"], {"latency_target_ms": "50", "batch_wait_timeout_ms": "50"})
