"""The operator's command for a server, and the port and the device that the server is given."""

import errno
import os
import re
import shlex
import socket

from ...base.errors import StartError
from ...base.host import nvidia

HOST = "127.0.0.1"
_ANOTHER_LOOPBACK = "127.0.0.2"
_PORT = "{port}"
_SELECTORS = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


def read_command(command: object, port: int) -> list[str]:
    """The program and its arguments. No message quotes them, since they may hold a key."""
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise StartError(f"proxy's command cannot be split into words: {error}") from None
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise StartError("proxy's command must be text, or a list of texts")
    if not any(_PORT in word for word in words):
        raise StartError(
            f"proxy's command must tell the server where to listen: --host {HOST} --port {_PORT}"
        )
    if re.match(r"\w+=", words[0]):
        raise StartError(
            "proxy's command begins with a variable, but no shell runs it; "
            "set the variable for the worker, or put the word env before it"
        )
    return [word.replace(_PORT, str(port)) for word in words]


def reserve_port() -> tuple[int, socket.socket]:
    """A port that is free on HOST, and a socket that holds it on another loopback address.

    While that socket is open, no other instance chooses the port, however long this one's server
    takes to bind it, and the kernel lets no server bind it on all addresses, as vLLM would by
    default. Only Linux has the other address.
    """
    reservation = socket.socket()
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port: int = probe.getsockname()[1]
        try:
            reservation.bind((_ANOTHER_LOOPBACK, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
        return port, reservation


def device_variables(device: str) -> dict[str, str]:
    """The variables with which a server sees that device and no other."""
    if device == "cpu":
        return {_SELECTORS["cuda"]: ""}
    kind, _, number = device.partition(":")
    if kind == "cuda":  # Some servers would run on the CPU in its place.
        present, reason = nvidia.default_devices(require_gpu=False)
        if device not in present:
            reason = reason or f"this worker can use only {', '.join(present)}"
            raise StartError(f"the device {device} is missing: {reason}")
    if kind not in _SELECTORS:
        return {}
    # The worker's devices are numbered within those that it was given.
    given = os.environ.get(_SELECTORS[kind])
    return {_SELECTORS[kind]: given.split(",")[int(number)].strip() if given else number}
