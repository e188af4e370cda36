"""Runs the examples of the README and the docs as they are written, on a rig's addresses.

An example is a code block or, in a shell block, each command. One test follows each page, and
fails if it leaves an example that EXCUSED does not list.
"""

import contextlib
import doctest
import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

from .rig import ROOT
from .servers import free_port
from .waiting import until

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}

_DOCKER = "needs a Docker engine"
_KUBERNETES = "needs a Kubernetes cluster"
EXCUSED = {
    "README.md": {"^make test$": "it is what runs these tests"},
    "deployment.md": {"docker compose": _DOCKER, "kubectl ": _KUBERNETES},
    "gpu.md": {
        "make (gpu-kit|check-gpu)": "they equip and check a GPU host; "
        "tests/benchmarks/test_gpu_check.py runs their parts on a CPU"
    },
    "models.md": {"kubectl ": _KUBERNETES},
}
"""For each page, a pattern for the examples that no test runs, and why."""

_SERVER = re.compile(r"(\w+=\S* )*jitney (worker|gateway)\b|.* flower ")
_READY = re.compile(r'"event": "(serving|listening)"|Visit me at')
_ADDRESS = re.compile(r"(?:://(?:\S*@)?|(?=localhost:|127\.0\.0\.1:))([\w.-]+(?::\d+)?)")


@functools.cache
def tokens_of(name):
    return MarkdownIt().enable("table").parse(PAGES[name].read_text())


def blocks_of(name):
    """The page's code blocks, each as a list of its examples."""
    blocks = [token for token in tokens_of(name) if token.type in ("fence", "code_block")]
    return [_commands(one.content) if one.info == "sh" else [one.content] for one in blocks]


def _commands(script):
    return [re.sub(r" +(&|# .*)$", "", line) for line in script.replace("\\\n", "").splitlines()]


def to_run(name):
    """The page's blocks, without the examples that are excused."""
    excuses = EXCUSED.get(name, ())
    blocks = (
        [example for example in block if not any(re.search(one, example) for one in excuses)]
        for block in blocks_of(name)
    )
    return [block for block in blocks if block]


@contextlib.contextmanager
def follow(name, rig, swaps=None):
    """A Reader of that page. By the end it must have taken every block; its servers then stop."""
    with contextlib.ExitStack() as cleanup:
        reader = Reader(name, rig, swaps or {}, cleanup)
        yield reader
    assert not reader.left, f"run these examples of {name}, or list them in EXCUSED: {reader.left}"


class Reader:
    """Someone who tries one page's examples in the current folder, naming each block by a phrase.

    `swaps` maps text in the examples to what replaces it. An example that still names a default
    port or another host is never run.
    """

    def __init__(self, name, rig, swaps, cleanup):
        self.left = to_run(name)
        self.environment = rig.environment
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{self.environment['PATH']}"
        self.environment["no_proxy"] = "127.0.0.1"
        self.logs = []
        self.gateway_port = free_port()
        self.swaps = {
            "127.0.0.1:6379": f"127.0.0.1:{rig.main.port}",
            "redis-cli": f"redis-cli -p {rig.main.port}",
            "127.0.0.1:8000": f"127.0.0.1:{self.gateway_port}",
            "jitney gateway": f"jitney gateway --port {self.gateway_port}",
        } | swaps
        self._cleanup = cleanup
        self._servers = []

    def text(self, *phrases):
        """These blocks, one after another."""
        return "\n".join(example for phrase in phrases for example in self.take(phrase))

    def save(self, file, *phrases):
        Path(file).write_text(self.text(*phrases))

    def python(self, *phrases, given="", then=""):
        """Run these blocks as one program, between two pieces of the test's own. Its output."""
        Path("example.py").write_text("\n".join([given, self.text(*phrases), then]))
        return self.run("python example.py")

    def sh(self, phrase):
        """Run a block's commands, and list their outputs. A server stays up, and gives none."""
        outputs = []
        for command in self.take(phrase):
            if _SERVER.match(command):
                self.serve(command)
            else:
                outputs.append(self.run(command))
        return outputs

    def run(self, command, stdin=""):
        """The output of a command, which must succeed. Later ones get the variables it sets."""
        done = subprocess.run(
            ["bash", "-aeo", "pipefail", "-c", f"{command}\nenv -0 > .variables"],
            env=self.environment,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        variables = os.fsdecode(Path(".variables").read_bytes()).split("\0")[:-1]
        self.environment = dict(variable.split("=", 1) for variable in variables)
        return done.stdout

    def serve(self, command):
        """Start a server, and wait until it is ready."""
        log = Path(f"server-{len(self.logs)}.log").absolute()
        self.logs.append(log)
        with log.open("wb") as file:
            process = subprocess.Popen(
                ["bash", "-c", f"exec env {command}"], env=self.environment, stderr=file
            )
        self._servers.append(process)
        self._cleanup.callback(_stop, process, log)
        until(lambda: _READY.search(log.read_text()) or process.poll() is not None, 200, command)
        assert process.poll() is None, log.read_text()

    def interrupt(self):
        """Stop the latest server with Ctrl-C."""
        process = self._servers.pop()
        process.send_signal(signal.SIGINT)
        process.wait(60)

    def next_block(self):
        """The examples of the first block that is left."""
        return [self._localised(example) for example in self.left.pop(0)]

    def shows(self, output):
        """The next block must show this output, with `...` in place of any text."""
        (shown,) = self.next_block()
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, output, flags), f"{shown}\n{output}"

    def take(self, phrase):
        """The examples of the one block that has this phrase."""
        found = [block for block in self.left if any(phrase in example for example in block)]
        assert len(found) == 1, f"{len(found)} of the blocks that are left have {phrase!r}"
        self.left.remove(found[0])
        return [self._localised(example) for example in found[0]]

    def _localised(self, example):
        for old, new in self.swaps.items():
            example = example.replace(old, new)
        for address in _ADDRESS.findall(example):
            # Ports that a test gets have five digits, and the default ones four.
            assert re.fullmatch(r"127\.0\.0\.1:\d{5}", address), f"swap {address} for the test's"
        return example


def _stop(process, log):
    process.terminate()
    try:
        assert process.wait(60) == 0, log.read_text()
    finally:
        process.kill()
    assert "Traceback" not in log.read_text()
