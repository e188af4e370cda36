"""Handlers that do as their inputs say, and note each load and call in the current folder."""

import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from jitney import Retry


def note(file, value):
    """SIGKILL can cut a write short, so each note begins by ending any line before it."""
    with open(file, "a") as journal:
        journal.write(f"\n{json.dumps(value)}\n")


def wait_for_gate(name):
    while not os.path.exists(f"gate-{name}"):
        time.sleep(0.002)


def times_seen(text):
    quoted = json.dumps(text)
    return sum(quoted in line for line in Path("calls").read_text().splitlines())


def obey(text):
    """Act on an input such as "sleep:0.5" or "raise:x". Most come back in upper case."""
    verb, _, rest = text.partition(":")
    if verb == "gate":
        wait_for_gate(rest)
    elif verb == "gil":  # Blocks in C, holding the GIL, until the FIFO is opened.
        ctypes.PyDLL(None).open(f"gate-{rest}".encode(), os.O_RDONLY)
    elif verb == "sleep":
        time.sleep(float(rest.partition(":")[0]))
    elif verb == "raise":
        raise ValueError(f"cannot serve {text}")
    elif verb == "giant":
        raise MemoryError("too big")
    elif verb == "refuse":
        return KeyError(text)
    elif verb == "stage":
        return text + "+"
    elif verb == "unsendable":
        return object()
    elif verb == "huge":
        return "x" * int(rest)
    elif verb == "print":  # So many lines of 100 bytes, to each stream.
        for stream in (sys.stdout, sys.stderr):
            stream.write(("." * 99 + "\n") * int(rest))
    elif verb == "exit":
        os._exit(3)
    elif verb == "hang":
        time.sleep(3600)
    elif verb == "child":
        note(
            "children", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid
        )
        wait_for_gate(rest)
    elif verb == "kill-worker":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(3600)
    elif verb == "flaky" and times_seen(text) <= int(rest.partition(":")[0]):
        return Retry("not yet")
    elif verb == "retry":
        raise Retry(f"never {rest}")
    elif verb == "retry-in" and times_seen(text) == 1:
        return Retry(delay=float(rest))
    return text.upper()


class Scripted:
    """The default handler of `rig.worker`. It passes each input to `obey`.

    Once there is a file leak-PID, each call of that process but its first runs out of memory.
    """

    def __init__(self, device, batch_s=0, load_gate=None):
        note("loads", os.getpid())
        if os.path.exists("break-loads"):
            raise OSError("the model file is gone")
        while os.path.exists("hang-loads"):
            time.sleep(0.002)
        if load_gate:
            wait_for_gate(load_gate)
        self.batch_s = batch_s
        self.used = False

    def __call__(self, texts):
        note("calls", texts)
        if self.used and os.path.exists(f"leak-{os.getpid()}"):
            raise MemoryError("leaked")
        self.used = True
        time.sleep(self.batch_s)
        return [obey(text) for text in texts]


def echo(inputs):
    return inputs


def filler(sizes):
    return [bytes(size) for size in sizes]


def stamp(inputs):
    """Returns the time at which each input started."""
    return [time.monotonic()] * len(inputs)


def spell(texts):
    """Streams each word of each text in turn, after obeying it."""
    note("calls", texts)
    words = [text.split() for text in texts]
    for position in range(max(map(len, words))):
        for index, own in enumerate(words):
            if position < len(own):
                yield index, obey(own[position])
    return [text.upper() for text in texts]


def endless(texts):
    """Serves one text after the other, and for "endless:N" yields N bytes again and again."""
    try:
        for index, text in enumerate(texts):
            verb, _, size = text.partition(":")
            yield index, text
            while verb == "endless":
                note("yields", 1)
                yield index, "x" * int(size)
    finally:
        note("closed", texts)
    return texts


class Modelled:
    """Answers with its model's name. The model "broken" cannot load, nor can one while there is a
    file hold-MODEL. With `alone`, it runs out of memory if another such process is alive."""

    def __init__(self, model="m", alone=False):
        note("models", model)
        if model == "broken" or os.path.exists(f"break-{model}"):
            raise OSError(f"there is no model {model}")
        if alone:
            self.device = open("device", "w")  # noqa: SIM115
            try:
                fcntl.flock(self.device, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note("clashes", model)
                raise MemoryError("the device is taken") from None
        while os.path.exists(f"hold-{model}") or os.path.exists(f"hold-{os.getppid()}"):
            time.sleep(0.002)
        self.model = model

    def __call__(self, texts):
        note("calls", texts)
        note("served", self.model)
        for index, text in enumerate(texts):
            yield index, self.model
            obey(text)
            yield index, self.model
        return [self.model] * len(texts)


class Stage:
    """Appends its name to each text. It obeys "NAME=ORDER" in one, and notes calls under NAME."""

    def __init__(self, name):
        self.name = name

    def __call__(self, texts):
        note(self.name, texts)
        for text in texts:
            for word in text.split():
                if word.startswith(f"{self.name}="):
                    obey(word.partition("=")[2])
        return [f"{text} {self.name}" for text in texts]


first, second, third = Stage("a").__call__, Stage("b").__call__, Stage("c").__call__


def keep(notices):
    for notice in notices:
        note("notices", notice)
    return [None] * len(notices)
