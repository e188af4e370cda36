"""A Redis and a worker for one command alone. Neither they nor their files outlive it.

The Redis opens no port. It listens on a Unix socket, in a folder that only this user can enter.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..base.errors import JitneyError, StartError
from ..base.host.orphans import Child
from ..broker.admin.queue_admin import QueueAdmin
from ..broker.redis.embedded import embedded_redis, free_port
from ..client import Queue
from ..config import ClientSettings, Settings, load

_DRAIN_S = 3.0
_MAX_SOCKET_FOLDER_BYTES = 80
"""A socket's whole path may have 103 bytes on macOS, and 107 on Linux."""


class PrivateWorker(NamedTuple):
    """A worker process, and the URL of the Redis that only it and its command use."""

    url: str
    process: Child

    def check(self) -> None:
        """If the worker has ended, raise StartError with the last line of its log."""
        if (status := self.process.poll()) is not None:
            words = self.process.last_words()
            if words.startswith("error: "):
                raise StartError(words.removeprefix("error: "))
            raise StartError(f"the worker ended with status {status}; it last said: {words}")

    def await_ready(self, queue: str) -> None:
        with closing(QueueAdmin(ClientSettings(redis_url=self.url), queue)) as admin:
            while not any(r.is_ready and not r.loading for r in admin.figures().workers.values()):
                self.check()
                time.sleep(0.05)

    @contextmanager
    def connect(self, name: str) -> Iterator[Queue]:
        """The queue, once it is served. If the worker ends, a wait raises as `check` does."""
        self.await_ready(name)
        with Queue(name, self.url) as queue:

            def watch() -> None:
                self.process.wait()
                queue.close()  # No other worker will come, so end the wait.

            threading.Thread(target=watch, daemon=True).start()
            try:
                yield queue
            except JitneyError:
                self.check()
                raise


def spare_metrics_port() -> list[str]:
    """Flags that leave the port in the settings, if any, to the folder's usual worker."""
    is_set = load(Settings).metrics_port
    return [f"--metrics-port={free_port()}", "--metrics-host=127.0.0.1"] if is_set else []


@contextmanager
def private_worker(
    arguments: Sequence[str], cwd: str | None = None, env: Mapping[str, str] | None = None
) -> Iterator[PrivateWorker]:
    """Run `jitney worker` with these arguments. From here on, this process is its client alone."""
    # The user's settings describe other servers. This one has no replica and no Celery broker.
    os.environ.update(JITNEY_MIN_REPLICAS="0", JITNEY_CELERY="false")
    with (
        tempfile.TemporaryDirectory(prefix="jitney-") as folder,
        _private_url() as url,
        embedded_redis(url, Path(folder, "redis")),
    ):
        flags = ["--redis-url", url, "--no-embedded-redis", "--no-celery"]
        process = Child(
            [sys.executable, "-P", "-m", str(__package__), "worker", *flags, *arguments],
            Path(folder, "worker.log"),
            signal.SIGKILL,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,  # The command's own input is not for the handler.
        )
        try:
            yield PrivateWorker(url, process)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DRAIN_S)
            process.kill()  # Nobody is left to read what it is still running.
            process.wait()


@contextmanager
def _private_url() -> Iterator[str]:
    usual = tempfile.gettempdir()
    parent = usual if len(os.fsencode(usual)) <= _MAX_SOCKET_FOLDER_BYTES else "/tmp"
    with tempfile.TemporaryDirectory(prefix="jitney-", dir=parent) as folder:
        yield f"unix://{quote(folder)}/redis"
