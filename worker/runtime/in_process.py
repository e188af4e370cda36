"""An instance's own code, run in the caller's process with no worker and no Redis."""

import asyncio
import bdb
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...base.engine import EngineTask, Report
from ...base.host import nvidia
from ...base.records import Failure
from ...config import QueueSettings
from ..messages import Abort, Add, Load
from .assembly import is_async
from .async_serving import serve_async
from .batches.async_engine import AsyncEngine
from .loading import find_handler, load_engine, select_device
from .serving import serve


def run_in_process(
    queue: QueueSettings,
    payloads: Sequence[bytes],
    given: Mapping[str, Any] | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> list[bytes | Failure]:
    """Each input's output or failure; both are in msgpack. A `Retry` is tried again at once.

    The handler and its hooks run on the caller's thread, except for an async handler whose
    caller is inside an event loop. `given` is as for `load_engine`.
    """
    device = "cpu"
    if queue.needs_device:
        device = (queue.instances or nvidia.default_devices(False)[0])[0]
    load = Load.of(queue.model_copy(update={"instances": (device,)}), device, "", "")
    load.hook_threads = 0
    select_device(load)
    given = dict(given or {})
    if "handler" not in given:
        given["handler"] = find_handler(load)
    source = _Inputs(queue, payloads)

    def run() -> None:
        engine = load_engine(load, warn, given, fatal=(bdb.BdbQuit,))  # The debugger's quit.
        if isinstance(engine, AsyncEngine):
            with engine.runner:
                while source.form_batches():
                    serve_async(engine, source)
        else:
            while source.form_batches():
                serve(engine, source)

    if is_async(given["handler"]) and _is_inside_loop():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run).result()
    else:
        run()
    return [source.outcomes[key] for key in range(len(payloads))]


class _Inputs:
    """Stands in for the worker: it gives out full batches, and keeps the outcomes."""

    on_abort: Callable[[], object] | None = None

    def __init__(self, queue: QueueSettings, payloads: Sequence[bytes]) -> None:
        self._size = 1 if queue.unbatched else queue.max_batch_size
        self._attempts_left = queue.max_attempts
        self._tasks = [EngineTask(key, payload) for key, payload in enumerate(payloads)]
        self._batches: list[Add] = []
        self.outcomes: dict[int, bytes | Failure] = {}
        for key, size in enumerate(map(len, payloads)):
            if size > queue.max_input_bytes:
                message = f"the input is {size} bytes; max_input_bytes is {queue.max_input_bytes}"
                self.outcomes[key] = Failure("rejected", "invalid_task", message)

    def form_batches(self) -> bool:
        """Begin an attempt at the tasks that need one. Returns whether there are any."""
        tasks = [task for task in self._tasks if task.key not in self.outcomes]
        firsts = reversed(range(0, len(tasks), self._size))
        self._batches = [Add(first + 1, tasks[first : first + self._size]) for first in firsts]
        self._attempts_left -= 1
        return bool(tasks)

    def claim(self, wait: bool = True) -> Add | None:
        return self._batches.pop() if wait and self._batches else None

    async def claim_async(self) -> Add | None:
        return self.claim()

    def aborted(self) -> list[Abort]:
        return []

    def report(self, report: Report) -> None:
        self.outcomes |= report.outputs
        for key, failure in report.failures.items():
            if not (failure.retry and self._attempts_left):
                self.outcomes[key] = failure

    def give_up(self, error: BaseException) -> None:
        raise error


def _is_inside_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
