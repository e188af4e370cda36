"""The process of the Celery app, seen from the worker. All its queues share one."""

import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from typing import Any

import msgspec
import structlog
from celery import Celery, states
from msgspec.structs import asdict, replace

from ...base.errors import JitneyError, StartError
from ...base.host.orphans import EXIT_GRACE_S, kill_group, kill_group_when_orphaned, module_launch
from ...config import WorkerConfig
from ..app_profile import AppProfile
from ..messages import Request
from ..results.canvas import Canvas, Origin
from ..results.outcomes import Outcome, failure, to_json
from .messages import Answer, Conclude, Load

_MAX_SUSPECTS = 10_000
_MAX_POLL_S = 2e6
"""The system call counts milliseconds in 32 bits."""
log = structlog.get_logger()


class AppLost(JitneyError):
    """The process has died, or was killed for taking too long."""


class AppProcess:
    """Starts the process, asks it one thing at a time, and starts another when it is lost."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._asking = threading.Lock()
        self._cleanup = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._load_after = 0.0
        self._profile: AppProfile | None = None

    def load(self) -> AppProfile:
        """Start a process, and wait for its import. Raises StartError."""
        own, queues = self._config.settings, self._config.queues.values()
        self._connection, theirs = Pipe()
        with theirs:
            command, options = module_launch("jitney.bridge.app", [theirs.fileno()], "-u")
            self._process = subprocess.Popen(command, **options)
        self._cleanup.enter_context(kill_group_when_orphaned(self._process.pid))
        urls = own.redis_url, own.celery_broker_url, own.celery_result_backend
        load = Load(own.celery_app or "", *urls, self._profile)
        timeout_s = max(queue.load_timeout_s for queue in queues)
        try:
            answer = self._ask(load, "load_timeout_s", timeout_s)
        except AppLost as error:
            answer = Answer(f"cannot import celery_app {load.app}: {error}")
        if not answer.profile:
            self.close()
            raise StartError(answer.error)
        self._profile = answer.profile
        return answer.profile

    def conclude(self, origin: Origin, task: str) -> Answer:
        """Raises AppLost if the process ends over this task, and StartError if there is none."""
        timeout_s = self._config.queues[origin.queue].batch_timeout_s
        with self._asking:
            if not self._process or self._process.poll() is not None:
                self._load_again()
            return self._ask(Conclude(origin, task), "batch_timeout_s", timeout_s)

    def stop(self) -> None:
        """Give the process a moment to run the app's exit hooks."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            if self._process:
                self._process.wait(EXIT_GRACE_S)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            kill_group(process.pid)
            process.wait()
        self._cleanup.close()

    def _load_again(self) -> None:
        """After a failure, not for a lease, since no result is delivered during an import."""
        if time.monotonic() < self._load_after:
            raise StartError("celery_app is not loaded")
        self.close()
        try:
            self.load()
        except (StartError, OSError) as error:
            self._load_after = time.monotonic() + self._config.settings.lease_s
            log.error("celery_app_failed", reason=str(error))
            raise

    def _ask(self, message: Load | Conclude, setting: str, timeout_s: float) -> Answer:
        reason = f"its process did not answer within {setting} = {timeout_s:g}"
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(message))
            if self._connection.poll(min(timeout_s, _MAX_POLL_S)):
                return msgspec.msgpack.decode(self._connection.recv_bytes(), type=Answer)
        except (EOFError, OSError):
            reason = "its process has died"
        self.close()
        raise AppLost(reason)


class AppCanvas(Canvas):
    """Has the user's app conclude one queue's tasks. A task that loses it twice does without it."""

    def __init__(self, own_app: "Celery[Any]", process: AppProcess, queue: str) -> None:
        super().__init__(own_app)
        self._process = process
        self._log = log.bind(queue=queue)
        self._suspects: set[str] = set()
        """The tasks over which the process has been lost once."""

    def conclude(
        self, task_id: str, request: Request, outcome: Outcome, origin: Origin
    ) -> str | None:
        if task_id in self._suspects:
            broken = self._conclude_in_steps(task_id, request, outcome, origin)
            self._suspects.discard(task_id)
            return broken
        try:
            return self._ask(task_id, request, outcome, origin)
        except RecursionError:
            return self._conclude_in_steps(task_id, request, outcome, origin)
        except AppLost:
            if len(self._suspects) >= _MAX_SUSPECTS:  # Other workers have concluded them.
                self._suspects.clear()
            self._suspects.add(task_id)
            raise

    def _conclude_in_steps(
        self, task_id: str, request: Request, outcome: Outcome, origin: Origin
    ) -> str | None:
        """The last try. Each error callback runs apart, so that none takes another with it."""
        uncalled = replace(request, errbacks=None)
        try:
            broken = self._ask(task_id, uncalled, outcome, origin)
        except (AppLost, RecursionError) as error:
            if outcome.state == states.SUCCESS:
                message = f"celery_app cannot send what follows the task in its canvas: {error}"
                outcome = failure("TaskFailed", message)
            super().conclude(task_id, uncalled, outcome, origin)
            broken = type(error).__name__
        if outcome.state == states.FAILURE:
            for errback in request.errbacks or ():
                alone = replace(request, errbacks=[errback], chain=None, chord=None)
                try:
                    self._ask(task_id, alone, outcome, origin)
                except (AppLost, RecursionError) as error:
                    broken = type(error).__name__
        return broken

    def _ask(self, task_id: str, request: Request, outcome: Outcome, origin: Origin) -> str | None:
        try:
            answer = self._process.conclude(origin, to_json([task_id, asdict(request), outcome]))
        except AppLost as error:
            self._log.error("celery_app_lost", reason=str(error))
            raise
        for error_type in answer.callback_errors:
            self._log.warning("celery_callback_failed", error_type=error_type)
        if answer.is_outage:
            raise JitneyError(f"celery_app has met {answer.error}")
        return answer.error or None
