"""A process that imports what one jitney command needs, and then forks for each run of it.

support/forks.py starts it as a script, with a socket's descriptor and the command's first words.
"""

import json
import os
import socket
import sys
from importlib import import_module

from jitney.cli import main
from jitney.cli.imports import long_lived_imports, without_opentelemetry

_MAX_REQUEST_BYTES = 2**20


def import_command(name, *flags):
    """Import what the command would, in its order, and nothing that only other commands need."""
    with long_lived_imports():
        with without_opentelemetry():
            main._app(name)
            if name == "gateway":
                import_module("jitney.client.asynchronous")
        if name == "gateway":
            import_module("jitney.gateway.server")
        if "--celery" in flags:
            import_module("jitney.bridge")


def serve(tests):
    """This returns only in a new process, with its request. The server ends when the tests do."""
    while True:
        message, streams, *_ = socket.recv_fds(tests, _MAX_REQUEST_BYTES, 3)
        if not message:
            os._exit(0)
        request = json.loads(message)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return request, streams
        for stream in streams:
            os.close(stream)
        tests.send(json.dumps(answer).encode())


def take_on(request, streams):
    """Become what a process would be that was started so."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        # The old object remembers what kind of file it had, such as whether it can seek.
        old, buffering = getattr(sys, name), 1 if name == "stderr" else -1
        new = open(number, old.mode, buffering, old.encoding, old.errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv[:] = ["jitney", *request["args"]]


if __name__ == "__main__":
    import_command(*sys.argv[2:])
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        start = serve(connection)
    take_on(*start)
    main.main()
