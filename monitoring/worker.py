"""A worker's metrics and probes. Whatever they say of the worker is read on its event loop."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter

from prometheus_client import Metric

from ..base.engine import Report
from ..base.records import Ending, Failure, HeldTask
from ..broker.admin.queue_admin import QueueAdmin
from ..config import WorkerConfig
from ..scheduler import Batch
from ..worker.observer import Observer, RunningWorker
from .queues import consumer_counts, queue_metrics, read_figures
from .server import serving
from .tallies import Tallies, tally_metrics

_LOOP_PATIENCE_S = 3.0
_STUCK = f"the event loop has not answered for {_LOOP_PATIENCE_S:g} s"


class Monitor(Observer):
    """Counts what a worker does, and serves that with the probes on its metrics port."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._tallies = {queue: Tallies() for queue in config.queues}
        self._admins = {q: QueueAdmin(config.settings, q, patient=False) for q in config.queues}

    async def run(self, worker: RunningWorker) -> None:
        self._worker = worker
        settings = self._config.settings
        assert settings.metrics_port
        with serving(self, settings.metrics_host, settings.metrics_port):
            await worker.drained.wait()

    # Counting, on the event loop

    def started(self, queue: str, batch: Batch) -> None:
        tallies, now = self._tallies[queue], time.monotonic()
        if not self._config.queues[queue].generates:
            tallies.batches[batch.reason] += 1
        admissions = Counter(map(attrgetter("admitted_at"), batch.tasks.values()))
        for admitted_at, count in admissions.items():
            tallies.queue_wait_seconds.observe(max(0, now - admitted_at), count)

    def stepped(self, queue: str, instance: str, report: Report) -> None:
        tallies = self._tallies[queue]
        tallies.gauges[instance].update(report.gauges)
        slots = self._config.queues[queue].batches_at_once
        tallies.instance_busy_seconds[instance] += report.run_s / slots
        if report.batch_size and report.run_s:
            tallies.batch_size.observe(report.batch_size)
            tallies.run_seconds.observe(report.run_s)
        for usage in report.usage.values():
            for kind in tallies.tokens:
                tallies.tokens[kind] += usage.get(f"{kind}_tokens", 0)

    def began_streaming(self, queue: str, task: HeldTask) -> None:
        waited = max(0, time.monotonic() - task.admitted_at)
        self._tallies[queue].time_to_first_token_seconds.observe(waited)

    def published(self, queue: str, endings: Sequence[Ending]) -> None:
        failed = [ending.outcome.status for ending in endings if type(ending.outcome) is Failure]
        tasks = self._tallies[queue].tasks
        tasks["ok"] += len(endings) - len(failed)
        for status in failed:
            tasks[status] += 1

    def ended_in_redis(self, queue: str, statuses: Mapping[str, int]) -> None:
        tallies = self._tallies[queue]
        tallies.cache_hits += statuses.get("cached", 0)
        for status, count in statuses.items():
            tallies.tasks["ok" if status == "cached" else status] += count

    def reclaimed(self, queue: str, count: int) -> None:
        self._tallies[queue].tasks_reclaimed += count

    def instance_lost(self, queue: str, instance: str) -> None:
        self._tallies[queue].instance_restarts[instance] += 1

    def loaded(self, queue: str, seconds: float) -> None:
        self._tallies[queue].loads["ok"] += 1
        self._tallies[queue].load_seconds.observe(seconds)

    def load_failed(self, queue: str) -> None:
        self._tallies[queue].loads["error"] += 1

    def swapped_out(self, queue: str) -> None:
        self._tallies[queue].swaps += 1

    # Answering, in the server's threads

    def collect(self) -> Iterator[Metric]:
        with suppress(TimeoutError):
            yield from self._worker.ask(self._own_metrics, _LOOP_PATIENCE_S)
        served = self._worker.queues
        reachable = {q: admin for q, admin in self._admins.items() if served[q].connected}
        yield from queue_metrics(list(self._admins), read_figures(reachable)[0])

    def why_not_alive(self) -> str:
        return self._probe(lambda: "")

    def why_not_ready(self) -> str:
        return self._probe(self._readiness)

    def _probe(self, ask: Callable[[], str]) -> str:
        try:
            return self._worker.ask(ask, _LOOP_PATIENCE_S)
        except TimeoutError:
            return _STUCK

    def _own_metrics(self) -> list[Metric]:
        workers = {queue: [one.counts()] for queue, one in self._worker.queues.items()}
        for queue, (counts,) in workers.items():
            self._tallies[queue].keep_instances([instance.id for instance in counts.instances])
        return [*tally_metrics(self._tallies), consumer_counts(workers)]

    def _readiness(self) -> str:
        if self._worker.draining.is_set():
            return "the worker is draining"
        for queue, served in self._worker.queues.items():
            if not served.connected:
                return f"Redis cannot be reached for the queue {queue}"
            counts = served.counts()
            if counts.hold:
                return f"the queue {queue} is held, since {counts.hold.reason}"
            if not counts.is_ready:
                return f"no instance of the queue {queue} has loaded its handler and is available"
        return ""
