"""Starts jitney's commands without starting Python, whose imports cost more than most tests do.

A command is forked from a server that has done that command's imports. It is a process of its own,
and ends as any other does. A worker's instances are still started by the worker, from nothing.

Python and libraries read variables as they start. So if a test sets any but those that jitney reads
later, its command gets a new Python. So does a test that limits its CPUs, or runs `JITNEY` itself.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

JITNEY = [sys.executable, "-P", "-m", "jitney.cli"]

_SERVER = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
_READ_LATER = ("JITNEY_", "PYTEST_", "COLUMNS")
_CAN_FORK = sys.platform == "linux"
"""The system's libraries on macOS are not safe to fork."""


class Launcher:
    """It forks the commands that have the `usual` variables, in any time zone."""

    def __init__(self, usual):
        self._usual = _read_at_start(usual) | {"TZ": None}
        self._usual_cpus = _CAN_FORK and os.sched_getaffinity(0)
        self._servers = {}
        self._lock = threading.Lock()

    def start(self, args, cwd, environment, stdin=0, stdout=1, stderr=2, fork=True):
        """The streams are descriptors. Returns a Popen, or a process that is used like one."""
        variables = _read_at_start(environment)
        if not (fork and args and _CAN_FORK and self._is_usual(variables)):
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            return subprocess.Popen([*JITNEY, *args], cwd=cwd, env=environment, **streams)
        words = (args[0], "--celery") if "--celery" in args else (args[0],)
        with self._lock:
            if (kind := (words, variables.get("TZ"))) not in self._servers:
                self._servers[kind] = _Server(words, variables)
        request = {"args": [*map(os.fspath, args)], "cwd": str(cwd), "environment": environment}
        return _Forked(self._servers[kind], request, [stdin, stdout, stderr])

    def run(self, args, cwd, environment, stdin=None, timeout=200, fork=True):
        """Like `subprocess.run`, with text and captured output."""
        (their_in, our_in), (our_out, their_out), (our_err, their_err) = (os.pipe() for _ in "012")
        try:
            process = self.start(args, cwd, environment, their_in, their_out, their_err, fork)
        finally:
            for end in (their_in, their_out, their_err):
                os.close(end)
        # Not waited for, since a process that the command has left may keep a pipe open.
        threads = ThreadPoolExecutor(3)
        threads.submit(_write, our_in, stdin or "")
        outputs = threads.map(_read, (our_out, our_err), timeout=timeout)
        threads.shutdown(wait=False)
        try:
            stdout, stderr = outputs
            return subprocess.CompletedProcess(args, process.wait(timeout), stdout, stderr)
        finally:
            process.kill()
            process.wait()

    def close(self):
        while self._servers:
            self._servers.popitem()[1].close()

    def _is_usual(self, variables):
        has_usual_cpus = os.sched_getaffinity(0) == self._usual_cpus
        return has_usual_cpus and variables | {"TZ": None} == self._usual


class _Server:
    def __init__(self, words, variables):
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [*_SERVER, str(theirs.fileno()), *words]
            self._process = subprocess.Popen(
                command, cwd="/", env=variables, pass_fds=[theirs.fileno()]
            )

    def ask(self, request, streams=()):
        with self._lock:
            socket.send_fds(self._socket, [json.dumps(request).encode()], streams)
            answer = self._socket.recv(100)
        assert answer, "the fork server has ended"
        return json.loads(answer)

    def close(self):
        self._socket.close()
        self._process.wait(60)


class _Forked:
    """Its parent reaps it only in `poll`, so no other process gets its pid before then."""

    def __init__(self, server, request, streams):
        self._server, self._lock = server, threading.Lock()
        self.args, self.returncode = request["args"], None
        self.pid = server.ask(request, streams)

    def poll(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._server.ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(min(0.002 + waited / 4, 0.05))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if not name.startswith(_READ_LATER)}


def _write(descriptor, text):
    with contextlib.suppress(BrokenPipeError), open(descriptor, "w") as pipe:
        pipe.write(text)


def _read(descriptor):
    with open(descriptor) as pipe:
        return pipe.read()
