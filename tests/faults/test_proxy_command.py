"""`proxy --option command=...`: a server that lives and dies with its instance."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from jitney import TaskFailed
from jitney.base.errors import StartError
from jitney.base.host import nvidia
from jitney.config import QueueSettings
from jitney.models.proxy import Proxy
from jitney.models.proxy.command import device_variables, read_command
from support.rig import TESTS, is_gone
from support.waiting import until

TINY = shlex.join([sys.executable, "-P", str(TESTS / "support/tiny_server.py")]) + " {port}"


def start(rig, words="", **settings):
    return rig.worker("q=proxy", option=f"command={TINY} {words}", **settings)


def said(task):
    return json.loads(task.result(60)["text"])


def await_end(*servers):
    until(lambda: all(is_gone(pid) for server in servers for pid in server["pids"]))


def test_no_shell_reads_the_command(rig):
    start(rig, "'two words' $HOME a,b ; touch made")
    words = ["two words", "$HOME", "a,b", ";", "touch", "made"]
    assert said(rig.queue().submit("hi"))["words"] == words


def test_an_instance_is_loading_until_its_server_is_healthy(rig):
    Path("loading").touch()
    worker = start(rig, wait=False)
    task = rig.queue().submit("hi")
    until(lambda: len(rig.journal("probes")) > 2)
    assert (rig.seen(), worker.events("instance_ready")) == ([], [])
    Path("loading").unlink()
    assert said(task)["prompt"] == "hi"


def test_a_server_that_dies_is_replaced_and_costs_no_attempt(rig):
    worker = start(rig, max_attempts=1)
    task = rig.block(rig.queue())
    [first] = rig.journal("servers")
    os.kill(first["pids"][0], signal.SIGKILL)
    await_end(first)
    rig.open()
    assert said(task)["pid"] == rig.journal("servers")[1]["pids"][0]
    assert [one["how"] for one in worker.events("server_lost")] == ["was killed by signal 9"]


@pytest.mark.storm
def test_a_server_that_stops_answering_is_replaced(rig):
    start(rig, batch_timeout_s=2)
    [first] = rig.journal("servers")
    os.kill(first["pids"][0], signal.SIGSTOP)
    await_end(first)
    assert said(rig.queue().submit("hi"))["pid"] != first["pids"][0]


@pytest.mark.storm
def test_a_server_that_lists_its_models_but_serves_nothing_is_replaced(rig):
    start(rig, batch_timeout_s=2, max_attempts=20)
    [first] = rig.journal("servers")
    Path(f"stuck-{first['pids'][0]}").touch()
    tasks = rig.queue().submit_many(["a", "b"])
    await_end(first)
    assert [said(task)["prompt"] for task in tasks] == ["a", "b"]


def test_an_input_that_kills_the_server_fails_alone(rig):
    start(rig, max_attempts=1)
    bad, *good = rig.queue().submit_many(["die", "a", "b"])
    with pytest.raises(TaskFailed):
        bad.result(100)
    assert [said(task)["prompt"] for task in good] == ["a", "b"]


@pytest.mark.parametrize("ending", ["stop", "kill", "kill the instance", "kill while loading"])
def test_no_process_outlives_its_instance(rig, ending):
    if ending == "kill while loading":
        Path("loading").touch()
    worker = start(rig, "stubborn", wait=ending != "kill while loading")
    [server] = until(lambda: rig.journal("servers"))
    if ending == "stop":
        assert worker.stop() == 0
    elif ending == "kill the instance":
        psutil.Process(server["pids"][0]).parent().kill()
    else:
        worker.kill()
    await_end(server)


def test_reload_and_scale_start_and_end_servers(rig):
    start(rig)
    assert rig.cli("reload", "q").returncode == 0
    old, new = rig.journal("servers")
    await_end(old)
    assert said(rig.queue().submit("hi"))["pid"] == new["pids"][0]
    assert rig.cli("scale", "q", "--worker", "w0", "--instances", "cpu,cpu").returncode == 0
    until(lambda: len(rig.journal("servers")) == 3)


def test_a_reload_whose_server_fails_leaves_the_old_one(rig):
    start(rig)
    Path("broken").touch()
    done = rig.cli("reload", "q")
    assert done.returncode
    assert "exited with status 1" in done.stdout + done.stderr
    assert said(rig.queue().submit("hi"))["pid"] == rig.journal("servers")[0]["pids"][0]


def test_a_reload_cannot_name_another_model_than_the_command_loads(rig):
    start(rig)
    done = rig.cli("reload", "q", "--model", "another")
    assert done.returncode
    assert "change the command" in done.stdout + done.stderr
    [server] = rig.journal("servers")
    assert said(rig.queue().submit("hi"))["pid"] == server["pids"][0]


def test_on_a_gpu_a_reload_ends_the_old_server_before_it_starts_the_new(rig):
    worker = start(rig, instances="mps")
    [old] = rig.journal("servers")
    Path("loading").touch()
    rig.admin().reload("", "")
    until(lambda: len(rig.journal("servers")) == 2)
    assert is_gone(old["pids"][0])
    Path("loading").unlink()
    until(lambda: any(one["step"] == "done" for one in worker.events("reloading")))


def test_an_idle_server_ends_and_returns_with_the_next_task(rig):
    start(rig, idle_unload_s=0.2)
    await_end(*rig.journal("servers"))
    assert said(rig.queue().submit("hi"))["prompt"] == "hi"


@pytest.mark.parametrize(
    ("command", "file", "reasons"),
    [
        (TINY, "broken", ["no such model", "exited with status 1 before it answered"]),
        (TINY, "loading", ["within load_timeout_s = 5"]),
        (f"{TINY} everywhere", "none", ["status 98", "listen on 127.0.0.1 alone"]),
        ("no-such-server {port}", "none", ["cannot be run", "no-such-server"]),
    ],
    ids=["exits", "never loads", "binds every address", "is missing"],
)
def test_a_server_that_cannot_start_stops_the_worker_with_the_reason(rig, command, file, reasons):
    Path(file).touch()
    limit = {"load_timeout_s": 5} if file == "loading" else {}
    worker = rig.worker("q=proxy", option=f"command={command}", wait=False, **limit)
    assert worker.process.wait(60)
    assert all(reason in worker.output for reason in reasons), worker.output
    await_end(*rig.journal("servers"))


def test_try_prints_only_the_output_and_leaves_no_process(rig):
    done = rig.cli("try", "proxy", '"hi"', "--option", f"command={TINY}")
    assert json.loads(json.loads(done.stdout)["text"])["prompt"] == "hi"
    [server] = rig.journal("servers")
    assert server["gpus"] == ""
    await_end(server)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("server --key secret", "where to listen"),
        ("", "where to listen"),
        ("server 'secret {port}", "No closing quotation"),
        (["server", "secret", "{port}", 1], "a list of texts"),
        ("KEY=secret server {port}", "put the word env before it"),
        (True, "a list of texts"),
    ],
)
def test_a_bad_command_is_refused_and_not_quoted(command, reason):
    with pytest.raises(StartError, match=reason) as refusal:
        read_command(command, 1)
    assert "secret" not in str(refusal.value)


def test_a_list_is_taken_word_for_word_but_for_the_port():
    assert read_command(["a b", '{"c": 1}', "--port={port}"], 7) == ["a b", '{"c": 1}', "--port=7"]


def test_a_command_and_a_url_exclude_each_other():
    with pytest.raises(StartError, match="not both"):
        Proxy("q", QueueSettings(handler="proxy"), url="http://server.test", command=TINY)


@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("3, 5", "5"), ("GPU-a,GPU-b", "GPU-b")])
def test_a_server_sees_only_the_gpu_of_its_instance(monkeypatch, given, seen):
    monkeypatch.setattr(nvidia, "_inspect_in_another_process", lambda: nvidia.Host(gpus=2))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if given:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    assert device_variables("cuda:1") == {"CUDA_VISIBLE_DEVICES": seen}


def test_a_missing_gpu_starts_no_server(rig):
    worker = start(rig, instances="cuda:99", wait=False)
    assert worker.process.wait(60)
    assert "the device cuda:99 is missing" in worker.output
    assert "torch" not in worker.output
    assert not rig.journal("servers")
