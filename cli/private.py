"""A Redis and a worker for one command alone. Neither they nor their files outlive it."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..base.errors import StartError
from ..base.orphans import signal_when_orphaned
from ..broker.admin import QueueAdmin
from ..broker.embedded import embedded_redis, free_url

_DRAIN_S = 3.0


class PrivateWorker(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        """Raise the worker's last words, if it has ended."""
        if (status := self.process.poll()) is not None:
            last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            if last_line.startswith("error: "):
                raise StartError(last_line.removeprefix("error: "))
            raise StartError(f"the worker ended with status {status}; it last said: {last_line}")

    def await_ready(self, queue: str) -> None:
        with closing(QueueAdmin(self.url, queue)) as admin:
            while not any(r.instances and not r.loading for r in admin.figures().workers.values()):
                self.check()
                time.sleep(0.05)


@contextmanager
def private_worker(
    arguments: Sequence[str], cwd: str | None = None, env: Mapping[str, str] | None = None
) -> Iterator[PrivateWorker]:
    """Run `jitney worker` with these arguments."""
    url = free_url()
    command = [sys.executable, "-P", "-m", str(__package__), "worker", "--redis-url", url]
    with (
        tempfile.TemporaryDirectory(prefix="jitney-") as folder,
        embedded_redis(url, Path(folder, "redis")),
        Path(folder, "worker.log").open("wb") as log,
    ):
        process = subprocess.Popen(
            [*command, "--no-embedded-redis", "--no-celery", *arguments],
            cwd=cwd,
            env=env,
            # The command's own input and output are not for the handler.
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal_when_orphaned(signal.SIGKILL),
        )
        try:
            yield PrivateWorker(url, process, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DRAIN_S)
            process.kill()  # Nobody is left to read what it is still running.
            process.wait()
