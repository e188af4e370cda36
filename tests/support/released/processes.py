"""The commands of whichever jitney comes first on PYTHONPATH, run in the current folder."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import redis

from ..waiting import until

SCRIPTED = "support.handlers:Scripted"
ECHO = "support.handlers:echo"
SPELL = "support.handlers:spell"
RETRY_AT_THE_STOP = "support.released.handlers:retry_at_the_stop"
VECTORS = "support.released.handlers:vectors"
VECTORS_BUT_FOR_ONE = "support.released.handlers:vectors_but_for_one"

_JITNEY = [sys.executable, "-P", "-m", "jitney.cli"]


def run(*args):
    done = subprocess.run([*_JITNEY, *args], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def connect():
    return redis.Redis.from_url(os.environ["JITNEY_REDIS_URL"])


def allow(user, *rules):
    """Give a user of Redis these rights besides its earlier ones. Returns the flags to log in."""
    with connect() as client:
        client.execute_command("ACL", "SETUSER", user, "on", ">password", *rules)
    return "--redis-url", os.environ["JITNEY_REDIS_URL"].replace("//", f"//{user}:password@")


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def status(queue):
    return json.loads(run("status", queue, "--json"))["queues"][queue]


def await_waiting(queue, count):
    until(lambda: status(queue)["waiting"] == count, what=f"{count} tasks to wait in {queue}")


def seen():
    """Every input that a handler has noted in this folder, in order."""
    lines = Path("calls").read_text().split("\n")[:-1] if Path("calls").exists() else []
    return [text for line in lines if line for text in json.loads(line)]


def await_seen(text, times=1):
    until(lambda: seen().count(text) >= times, what=f"a handler to be given {text!r}")


@contextmanager
def started(*args, **options):
    """A command that is killed at the end of the block, unless it has ended."""
    with (
        Path(f"{args[0]}.log").open("wb") as log,
        subprocess.Popen([*_JITNEY, *args], stdout=log, stderr=log, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def killed_worker(*args):
    """A worker that is killed at the end of the block, so that it still holds its tasks."""
    with _worker(*args, "--lease-s", "5") as process:
        yield process


@contextmanager
def stopped_worker(*args):
    """A worker that gets SIGTERM at the end of the block. The gate "stop" opens while it drains."""
    with _worker(*args) as process:
        yield process
        process.terminate()
        until(lambda: _events("worker", "draining"), what="the worker to drain")
        Path("gate-stop").touch()
        assert process.wait(60) == 0, Path("worker.log").read_text()


@contextmanager
def gateway_client(environment=None):
    """OpenAI's client with a tenant's key, and a gateway that lasts as long as the block."""
    flags = "--port", "0", "--tenant-keys", "acme=key-of-acme"
    with started("gateway", *flags, env=environment) as process:
        (listening,) = await_event(process, "gateway", "listening")
        with openai.OpenAI(base_url=f"{listening['url']}/v1", api_key="key-of-acme") as client:
            yield client


@contextmanager
def _worker(*args):
    with started("worker", *args, "--name", "old", "--instances", "cpu") as process:
        await_event(process, "worker", "serving")
        yield process


def await_event(process, command, event):
    def logged():
        assert process.poll() is None, Path(f"{command}.log").read_text()
        return _events(command, event)

    return until(logged, what=f"the {command} to log {event}")


def _events(command, event):
    whole_lines = Path(f"{command}.log").read_text().rpartition("\n")[0]
    return [line for line in json_lines(whole_lines) if line["event"] == event]
