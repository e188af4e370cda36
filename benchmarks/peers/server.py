"""A peer's server, which lives and dies with the driver's process group."""

import os
import signal
import subprocess
import sys
import threading


def start_server(module: str, *flags: str, **variables: str) -> None:
    """Run the module as a program. If it ends, so does the group, or a client would wait on."""
    server = subprocess.Popen([sys.executable, "-m", module, *flags], env=os.environ | variables)

    def watch() -> None:
        print(f"{module} ended with status {server.wait()}", file=sys.stderr, flush=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
