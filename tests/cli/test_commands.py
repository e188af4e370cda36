import json
import re
import signal
import subprocess
import sys
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

import pytest

from jitney.config import ConfigError, load_client
from support.rig import ROOT, is_gone
from support.servers import free_port
from support.waiting import until

BROKEN = """
import os
not_callable = 3
def two(a, b): ...
async def waits(inputs): ...
class Raises:
    def __init__(self, device): raise OSError("no weights\\nsecond line")
class Dies:
    def __init__(self, device): os._exit(7)
"""


def assert_one_line(done, cause):
    assert done.returncode
    (line,) = done.stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nowhere:f"], "cannot import the handler nowhere:f: ModuleNotFoundError"),
        (["broken:missing"], "has no attribute 'missing'"),
        (["broken.py"], "must be module:attribute"),
        (["broken:not_callable"], "is not callable"),
        (["broken:two"], "must take one list of inputs"),
        (["builtins:sorted", "--concurrency=2"], "is not async def"),
        (["builtins:sorted", "--preprocess=broken:waits"], "must be a plain function"),
        (["broken:Raises"], "cannot build the handler broken:Raises: OSError: no weights"),
        (["broken:Raises", "--option", "x=1"], "unexpected keyword argument 'x'"),
        (["broken:Dies", "--instances", "cpu,cpu"], "exited with status 7 while it loaded"),
        (["support.handlers:echo", "--instances", "cuda:99"], "the device cuda:99 is missing"),
        (["embed", "--max-batch-size", "lots"], "max_batch_size = 'lots'"),
        (["embed", "--resources", "gb=2", "--device-resources", "gb=1"], "needs gb = 2"),
        (["embed", "--embedded-redis"], "is in use"),
    ],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(rig, args, cause):
    (rig.folder / "broken.py").write_text(BROKEN)
    task = rig.queue("echo").submit("kept")
    assert_one_line(rig.cli("worker", *args), cause)
    assert task.status() == "waiting"


def test_an_unreachable_or_too_old_redis_stops_the_start(rig):
    nowhere = f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    for command in (["worker", "embed"], ["status"], ["submit", "q", "1"]):
        done = rig.cli(*command, "--redis-url", nowhere)
        assert_one_line(done, "cannot reach Redis")
        assert "hunter2" not in done.stderr
    proxy = rig.proxy()
    proxy.rewrite = lambda reply: re.sub(rb"redis_version:\d", b"redis_version:6", reply)
    assert_one_line(rig.cli("worker", "embed", "--redis-url", proxy.url), "Redis 7.0 or later")


def test_an_unknown_flag_names_itself(rig):
    done = rig.cli("worker", "embed", "--max-bach-size", "3")
    assert done.returncode == 2
    assert "--max-bach-size" in done.stderr


@pytest.mark.parametrize(
    ("command", "flag"), [("gateway", "--port"), ("exporter", "--metrics-port")]
)
def test_a_misspelt_key_in_the_file_stops_a_server_but_not_a_producer(rig, command, flag):
    (rig.folder / "jitney.toml").write_text('api_kye = "secret"\n[queues.embed]\n')
    done = rig.cli(command, flag, str(free_port()))
    assert_one_line(done, "'api_kye' is not a setting here; did you mean api_key?")
    assert rig.queue().submit(1).status() == "waiting"


@pytest.mark.parametrize(
    "line",
    [
        "JITNEY_API_KEY: hunter2",
        "JITNEY_API_KEY='hunter2",
        "- JITNEY_API_KEY=hunter2",
        "set JITNEY_API_KEY=hunter2",
        "$env:JITNEY_API_KEY=hunter2",
    ],
)
def test_a_line_of_ours_in_dotenv_that_cannot_be_read_is_not_passed_over(line):
    sound = "# JITNEY_A: 1\nOTHER: broken\nMY_JITNEY_B=JITNEY_C\nJITNEY_MODEL=\n"
    sound += "HEADERS='a: 1\njitney_tenant: acme'\nexport jitney_min_replicas = 2\n"
    Path(".env").write_text(sound)
    assert load_client().min_replicas == 2
    Path(".env").write_text(sound + line)
    with pytest.raises(ConfigError, match=r"\.env: line 8 .* write JITNEY_API_KEY=VALUE") as caught:
        load_client()
    assert "hunter2" not in str(caught.value)


def test_the_help_lists_every_command_and_a_typo_gets_a_hint(rig):
    documented = re.findall(r"^### jitney (\w+)", (ROOT / "docs/settings.md").read_text(), re.M)
    assert set(re.findall(r"^  (\w+)  ", rig.cli("--help").stdout, re.M)) == set(documented)
    assert "Did you mean 'worker'?" in rig.cli("wroker").stderr


@pytest.mark.parametrize(
    ("command", "needless"),
    [
        ("submit", {"rich.console", "structlog", "jitney.worker"}),
        ("worker", {"jitney.client", "prometheus_client"}),
        ("exporter", {"jitney.client", "jitney.worker"}),
        ("map", {"structlog", "jitney.worker"}),
    ],
)
def test_a_command_imports_only_what_it_needs(command, needless):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    program += "import jitney.cli.__main__"
    shown = subprocess.check_output([sys.executable, "-c", program, command, "--help"], text=True)
    imported = set(shown.splitlines()[-1].split())
    assert any(fnmatch(name, f"jitney.cli*.{command}") for name in imported)
    assert not imported & {"torch", "numpy", "celery", "fastapi", *needless}


def test_a_missing_extra_is_named(rig):
    (rig.folder / "uvicorn.py").write_text("raise ModuleNotFoundError(name='uvicorn')")
    done = rig.cli("gateway", PYTHONPATH=str(rig.folder))
    assert_one_line(done, "needs uvicorn; install jitney with its [gateway] extra")


def test_submit_and_status(rig):
    assert rig.cli("status").stdout == "No queues yet.\n"
    rig.xadd("[bold]only-xadd", input="1")
    rig.worker("q=support.handlers:echo")
    assert json.loads(rig.cli("submit", "q", '{"é": [1, null]}').stdout) == {"é": [1, None]}
    assert rig.cli("submit", "q", "-", stdin='\ufeff"piped"\r\n').stdout == '"piped"\n'
    assert rig.cli("submit", "q", "-5").stdout == "-5\n"
    assert_one_line(rig.cli("submit", "q", "hello"), "text needs its own quotes")
    assert_one_line(rig.cli("submit", "a b", "1"), "no braces, spaces")
    assert_one_line(rig.cli("submit", "idle", "1", "--timeout", "0"), "it goes on")
    table = rig.cli("status", COLUMNS="120").stdout
    assert re.search(r"\[bold\]only-xadd +1 .*no worker", table)
    assert "w0/0 cpu 1" in table


def test_the_embedded_redis_is_private_persistent_and_ends_with_its_worker(rig):
    port = free_port()
    rig.url = f"redis://:p%22w%20d@127.0.0.1:{port}/0"
    worker = rig.worker(embedded_redis=True)
    queue = rig.queue()
    assert queue.submit("kept", id="doc").result(30) == "KEPT"
    (server,) = [child for child in worker.children() if "-server" in child.name()]
    assert {c.laddr for c in server.net_connections() if c.status == "LISTEN"} == {
        ("127.0.0.1", port)
    }
    second = rig.cli(
        "worker", "embed", "--embedded-redis", "--redis-url", f"redis://localhost:{free_port()}"
    )
    assert_one_line(second, "another embedded Redis")
    worker.signal(signal.SIGINT)
    assert worker.process.wait(30) == 0
    assert not server.is_running()

    worker = rig.worker(embedded_redis=True)
    assert queue.task("doc").result(30) == "KEPT"
    children = worker.children()
    worker.kill()
    until(lambda: all(is_gone(child.pid) for child in children))


def test_the_version_is_that_of_the_installed_package(rig):
    done = rig.cli("--version")
    assert (done.returncode, done.stdout) == (0, f"jitney {metadata.version('jitney')}\n")
    assert "--version" in rig.cli("--help").stdout
