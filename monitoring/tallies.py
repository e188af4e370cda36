"""What one worker has counted for one queue.

These are plain numbers, owned by the event loop. prometheus-client's own counters take a lock for
each observation, which would show at ten thousand tasks a second.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from ..base.log_stream import log_streams

_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    300,
    1800,
)
_SIZES = tuple(2**power for power in range(15))

_HISTOGRAMS = {
    "batch_size": "The sum of the sizes in each call of a handler, or step of generate.",
    "queue_wait_seconds": "From a task's admission, or falling due, to its start.",
    "run_seconds": "Each call of a handler, or step of generate.",
    "time_to_first_token_seconds": "From a streaming task's admission to its first chunk.",
    "load_seconds": "From an instance's start until its handler has loaded.",
}
_COUNTERS = {
    "tasks": ("status", "Final results."),
    "batches": ("reason", "Batches, by why they left."),
    "tokens": ("kind", "Tokens of the built-in handlers' tasks; cached is part of prompt."),
    "instance_busy_seconds": ("instance_id", "Time spent in the handler."),
    "instance_restarts": ("instance_id", "Instances that died and were replaced."),
    "loads": ("status", "Loads of a handler."),
}
_TOTALS = {
    "tasks_reclaimed": "Tasks taken back from dead workers.",
    "cache_hits": "Tasks that got the result of an equal input, and did not run.",
    "swaps": "Instances that were unloaded to make room for another.",
}
_GAUGES = {
    "device_memory_bytes": "What an instance holds on its GPU, or else in main memory.",
    "cache_blocks": "The blocks in an instance's prefix cache.",
    "cache_blocks_used": "Those that running sequences hold.",
}


class Histogram:
    """How many values fell at or below each bound, and above the one before it."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Tallies:
    """The counters, histograms and gauges of one queue in this worker."""

    def __init__(self) -> None:
        # Series start at 0, or a rate would miss the first event.
        self.tasks = Counter(dict.fromkeys(("ok", "error", "rejected", "expired", "cancelled"), 0))
        self.batches = Counter(dict.fromkeys(("full", "preferred", "timeout"), 0))
        self.tokens = Counter(dict.fromkeys(("prompt", "cached", "output"), 0))
        self.instance_busy_seconds: defaultdict[str, float] = defaultdict(float)
        self.instance_restarts: Counter[str] = Counter()
        self.loads = Counter(dict.fromkeys(("ok", "error"), 0))
        self.tasks_reclaimed = self.cache_hits = self.swaps = 0
        self.load_seconds = Histogram(_SECONDS)
        self.batch_size = Histogram(_SIZES)
        self.queue_wait_seconds = Histogram(_SECONDS)
        self.run_seconds = Histogram(_SECONDS)
        self.time_to_first_token_seconds = Histogram(_SECONDS)
        self.gauges: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def keep_instances(self, ready: Sequence[str]) -> None:
        for instance in ready:
            self.instance_busy_seconds[instance] += 0
            self.instance_restarts[instance] += 0
        self.gauges = defaultdict(dict, {instance: self.gauges[instance] for instance in ready})


def tally_metrics(queues: Mapping[str, Tallies]) -> Iterator[Metric]:
    for name, (label, meaning) in _COUNTERS.items():
        counter = CounterMetricFamily(f"jitney_{name}", meaning, labels=["queue", label])
        for queue, tallies in queues.items():
            for value, count in getattr(tallies, name).items():
                counter.add_metric([queue, value], count)
        yield counter

    for name, meaning in _TOTALS.items():
        total = CounterMetricFamily(f"jitney_{name}", meaning, labels=["queue"])
        for queue, tallies in queues.items():
            total.add_metric([queue], getattr(tallies, name))
        yield total

    meaning = "Lines of the worker and its instances that nobody read in time."
    dropped = CounterMetricFamily("jitney_log_lines_dropped", meaning, labels=["stream"])
    for name, stream in log_streams.items():
        dropped.add_metric([name], stream.dropped)
    yield dropped

    for name, meaning in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"jitney_{name}", meaning, labels=["queue"])
        for queue, tallies in queues.items():
            histogram = getattr(tallies, name)
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([queue], buckets, histogram.sum)
        yield family

    for name, meaning in _GAUGES.items():
        gauge = GaugeMetricFamily(f"jitney_{name}", meaning, labels=["queue", "instance_id"])
        for queue, tallies in queues.items():
            for instance, values in tallies.gauges.items():
                gauge.add_metric([queue, instance], values.get(name, 0))
        yield gauge
