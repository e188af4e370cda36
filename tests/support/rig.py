"""A Redis, workers and clients for one test, all real. The next test finds none of them."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin

from . import shared_servers
from .forks import JITNEY as JITNEY
from .forks import Launcher
from .layout import Inside
from .proxy import Proxy
from .servers import PROGRAM, Server
from .waiting import until

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
SCRIPTED = "q=support.handlers:Scripted"


def command_environment():
    path = f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}"
    modules = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": modules, "PATH": path}


launcher = Launcher(command_environment())


class Counts(NamedTuple):
    """A queue's tasks that have not ended."""

    waiting: int = 0
    running: int = 0
    deferred: int = 0
    """Those of the waiting tasks that a worker holds, or has handed back."""
    delayed: int = 0


def flags_of(settings):
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        flags += [flag] if value is True else [flag, str(value)]
    return flags


class Worker:
    """With `piped`, its standard error and output go through a pipe, whose reader can stall."""

    def __init__(self, rig, name, args, cwd, environment, piped=False):
        self.name = name
        self._log = rig.folder / f"{name}-{len(rig.workers)}.log"
        self._reader = None
        with self._log.open("wb") as log:
            streams = {"stderr": log.fileno()}
            if piped:
                self._reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
                streams = dict.fromkeys(["stdout", "stderr"], self._reader.stdin.fileno())
            self.process = launcher.start(
                ["worker", *args], cwd, environment, fork=rig.forks, **streams
            )

    def stall_log(self):
        """Stop reading, and fill the pipe with empty lines, so that the very next write blocks."""
        self._reader.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(self._reader.pid).status() == psutil.STATUS_STOPPED)
        # Opened anew, or the worker's own descriptor would stop blocking too.
        pipe = os.open(f"/proc/self/fd/{self._reader.stdin.fileno()}", os.O_WRONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(pipe, b"\n" * 4096)
        os.close(pipe)

    def resume_log(self):
        self._reader.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()
        if self._reader:
            self.resume_log()
            self._reader.communicate(timeout=60)

    @property
    def output(self):
        return self._log.read_text()

    def events(self, event):
        """The lines of that event in the log so far, as dicts. It does not wait."""
        lines = [json.loads(line) for line in self.output.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"] == event]

    def await_serving(self, queues=1):
        def serving():
            assert self.process.poll() is None, self.output
            return len(self.events("serving")) >= queues

        until(serving, 200)

    def signal(self, number):
        self.process.send_signal(number)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.workers = []
        self.forks = True
        """Whether workers and commands may be forked. If not, each gets a new Python."""
        self._cleanup = contextlib.ExitStack()
        self._admins = {}
        self.main = self._cleanup.enter_context(shared_servers.borrow())

    @property
    def redis(self):
        return self.main.redis

    @property
    def main(self):
        return self._main

    @main.setter
    def main(self, server):
        self._main, self.url = server, server.url

    @property
    def environment(self):
        return command_environment() | {"JITNEY_REDIS_URL": self.url}

    def server(self, *config, **options):
        """Start a server of this test's own."""
        server = Server(self.folder, *config, **options)
        self._cleanup.callback(server.kill)
        return server

    def proxy(self):
        return self._cleanup.enter_context(contextlib.closing(Proxy(self.main.port)))

    def worker(
        self, *handlers, name=None, wait=True, cwd=None, environment=None, piped=False, **settings
    ):
        """Start a worker; by default, the scripted handler on the queue q. Settings are flags."""
        handlers = handlers or (SCRIPTED,)
        name = name or f"w{len(self.workers)}"
        flags = flags_of({"name": name, "instances": "cpu"} | settings)
        environment = environment or self.environment
        worker = Worker(self, name, [*handlers, *flags], cwd or self.folder, environment, piped)
        self.workers.append(worker)
        self._cleanup.callback(worker.close)
        if wait:
            queues = [handler.partition("=")[0] for handler in handlers]
            worker.await_serving(len(queues))
            for queue in queues:
                until(lambda queue=queue: self._lists(queue, name), what="the worker's counts")
        return worker

    def queue(self, name="q", url=None):
        return self._cleanup.enter_context(Queue(name, url or self.url))

    def cli(self, *args, stdin=None, **variables):
        return launcher.run(args, self.folder, self.environment | variables, stdin, fork=self.forks)

    def admin(self, queue="q"):
        if (self.url, queue) not in self._admins:
            admin = self._cleanup.enter_context(contextlib.closing(QueueAdmin(self.url, queue)))
            self._admins[self.url, queue] = admin
        return self._admins[self.url, queue]

    def figures(self, queue="q"):
        return self.admin(queue).figures()

    def counts(self, queue="q"):
        figures = self.figures(queue)
        return Counts(*(getattr(figures, name) for name in Counts._fields))

    def tenants(self, queue="q"):
        return self.admin(queue).tenants(self.figures(queue).now)

    def waiting_by_tenant(self, queue="q"):
        return {name: one.waiting for name, one in self.tenants(queue).items() if one.waiting}

    def is_idle(self, queue="q"):
        """Whether no task waits or runs. Some may be delayed."""
        counts = self.counts(queue)
        return not counts.waiting and not counts.running

    def consumers(self, queue="q"):
        workers = self.figures(queue).workers.values()
        return {one.id: one.consumers for listed in workers for one in listed.instances}

    def journal(self, name="calls"):
        """What has been noted under that name, but for the notes that a kill has cut short."""
        file, notes = self.folder / name, []
        for line in file.read_text().split("\n")[:-1] if file.exists() else []:
            with contextlib.suppress(json.JSONDecodeError):
                notes.append(json.loads(line))
        return notes

    def seen(self):
        """Every input that the scripted handler was given, in order."""
        return [text for batch in self.journal() for text in batch]

    def block(self, queue, gate="a", **options):
        """Keep an instance busy until the gate is opened."""
        task = queue.submit(f"gate:{gate}", **options)
        until(lambda: f"gate:{gate}" in self.seen() and task.status() == "running")
        return task

    def open(self, gate="a"):
        (self.folder / f"gate-{gate}").touch()

    def xadd(self, queue="q", **fields):
        return self.redis.xadd(f"jitney:{{{queue}}}:tasks", fields).decode()

    def results(self, count, reply_to=None, queue="q"):
        """The entries of a public result stream, once there are `count`."""
        key = f"jitney:{{{queue}}}:results" + (f":{reply_to}" if reply_to else "")
        until(lambda: self.redis.xlen(key) >= count, what=f"{count} results in {key}")
        return [
            {
                name.decode(): value.decode(errors="surrogateescape")
                for name, value in fields.items()
            }
            for _, fields in self.redis.xrange(key)
        ]

    def await_delivery(self, queue="q"):
        """Wait until the one worker knows that Redis has all that a client has seen so far.

        Its round trips go one at a time, so it does by the time that it renews its lease again.
        """
        _await_change(self.inside(queue).lease_ends)

    def await_heartbeat(self, queue="q"):
        """Wait until the one worker has the answer to a heartbeat that it sends from now on."""
        _await_change(self.inside(queue).last_heartbeat)
        self.await_delivery(queue)

    def await_recalls(self, queue="q"):
        """Wait until workers have let go of cancelled tasks; `cancel` itself waits only a while."""
        until(lambda: not self.inside(queue).has_recalls())

    def inside(self, queue="q"):
        return Inside(self.redis, queue)

    def key_names(self, queue="q"):
        return self.inside(queue).key_names()

    def assert_drained(self, queue="q", but_for=()):
        """Nothing waits, runs or is pending, and no task or tenant has left a key behind."""
        until(lambda: self.counts(queue) == Counts(), what="the queue to drain")
        self.inside(queue).assert_at_rest(but_for)

    def close(self):
        self._cleanup.close()
        for worker in self.workers:
            assert "Traceback" not in worker.output, worker.output

    def _lists(self, queue, name):
        workers = self.figures(queue).workers.values()
        return any(r.name == name and r.is_ready and not r.loading for r in workers)


def _await_change(read):
    before = read()
    until(lambda: read() != before)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
