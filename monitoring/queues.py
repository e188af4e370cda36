"""The metrics that are read from Redis at each scrape, and so are the same from every source."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..base.errors import JitneyError
from ..base.records import WorkerCounts
from ..broker.admin.figures import Figures
from ..broker.admin.queue_admin import QueueAdmin


def _longest_batch_s(figures: Figures) -> float:
    instances = (one for worker in figures.workers.values() for one in worker.instances)
    return max(map(figures.running_for_s, instances), default=0)


_FIGURES: dict[str, tuple[Callable[[Figures], float | None], str]] = {
    "waiting": (attrgetter("waiting"), "Tasks that could start and have not."),
    "oldest_wait_seconds": (attrgetter("oldest_wait_s"), "The age of the oldest waiting task."),
    "running": (attrgetter("running"), "Tasks that are running on a live worker."),
    "deferred": (attrgetter("deferred"), "Waiting tasks that a worker holds or has handed back."),
    "delayed": (attrgetter("delayed"), "Tasks that are not due yet."),
    "held": (attrgetter("held"), "Results that wait for another queue, or for Celery's backend."),
    "dead": (attrgetter("dead"), "Dead letters."),
    "dead_ordinary": (
        attrgetter("dead_letters.ordinary"),
        "Those of errors that were final at once.",
    ),
    "dead_bytes": (attrgetter("dead_letters.bytes"), "What they count against max_dead_bytes."),
    "sharing": (attrgetter("sharing"), "Waiting tasks that will get the result of an equal one."),
    "cache_bytes": (attrgetter("cache_bytes"), "What the cache of results holds in Redis."),
    "instances": (
        lambda figures: sum(len(worker.instances) for worker in figures.workers.values()),
        "Ready instances, over all workers.",
    ),
    "unloaded_instances": (
        lambda figures: sum(worker.unloaded for worker in figures.workers.values()),
        "Instances that will load when they have work.",
    ),
    "paused": (attrgetter("paused"), "1 while the queue is paused."),
    "paused_workers": (
        lambda figures: sum(worker.paused for worker in figures.workers.values()),
        "Live workers that were paused one by one, as Flower does.",
    ),
    "held_workers": (
        lambda figures: sum(bool(worker.hold) for worker in figures.workers.values()),
        "Live workers whose server, behind proxy or webhook, takes no requests.",
    ),
    "arrivals_per_second": (attrgetter("arrivals_per_s"), "The recent rate of new tasks."),
    "done_per_second": (attrgetter("done_per_s"), "The recent rate at which workers end tasks."),
    "failed_per_second": (attrgetter("failed_per_s"), "The recent rate of errors."),
    "drain_seconds": (attrgetter("drain_s"), "The time until no task waits, at these rates."),
    "longest_batch_seconds": (_longest_batch_s, "The longest that an instance is in its batch."),
    "max_size": (attrgetter("limits.max_queue_size"), "The max_queue_size in force."),
    "rate_limit": (lambda figures: figures.limits.rate_limit or None, "The rate_limit in force."),
}
"""How each gauge is read, and its meaning. It is left out where it reads None."""
_VERSIONS: dict[str, tuple[str, Callable[[Figures], Counter[str]], str]] = {
    "workers": (
        "version",
        lambda figures: Counter(one.version for one in figures.workers.values()),
        "Live workers, by version.",
    ),
    "model_versions": (
        "model_version",
        attrgetter("model_versions"),
        "Ready instances, by the version of their model.",
    ),
}


def read_figures(admins: Mapping[str, QueueAdmin]) -> tuple[dict[str, Figures], dict[str, str]]:
    """The figures of the queues that can be read, and for each other the reason.

    Those others are left out, since a made-up 0 would tell an autoscaler to stop.
    """
    figures, reasons = {}, {}
    for queue, admin in admins.items():
        try:
            figures[queue] = admin.figures()
        except JitneyError as error:
            reasons[queue] = str(error)
    return figures, reasons


def queue_metrics(queues: list[str], figures: Mapping[str, Figures]) -> Iterator[Metric]:
    readable = GaugeMetricFamily(
        "jitney_queue_readable", "1 if Redis answered for the queue.", labels=["queue"]
    )
    for queue in queues:
        readable.add_metric([queue], queue in figures)
    yield readable
    for name, (read, meaning) in _FIGURES.items():
        gauge = GaugeMetricFamily(f"jitney_queue_{name}", meaning, labels=["queue"])
        for queue, known in figures.items():
            if (value := read(known)) is not None:
                gauge.add_metric([queue], value)
        yield gauge
    dropped = CounterMetricFamily(
        "jitney_queue_dead_dropped", "Dead letters dropped for lack of room.", labels=["queue"]
    )
    for queue, known in figures.items():
        dropped.add_metric([queue], known.dead_letters.dropped)
    yield dropped
    for name, (label, count_by_label, meaning) in _VERSIONS.items():
        gauge = GaugeMetricFamily(f"jitney_queue_{name}", meaning, labels=["queue", label])
        for queue, known in figures.items():
            for version, count in count_by_label(known).items():
                gauge.add_metric([queue, version], count)
        yield gauge


def consumer_counts(workers: Mapping[str, list[WorkerCounts]]) -> Metric:
    # Prometheus keeps the label "instance" for the target that it scrapes.
    gauge = GaugeMetricFamily(
        "jitney_instance_consumers",
        "How much more an instance can start.",
        labels=["queue", "instance_id"],
    )
    for queue, listed in workers.items():
        # A restarted worker's predecessor, which comes first, may still be listed under its name.
        counts = {one.id: one.consumers for worker in listed for one in worker.instances}
        for instance, count in counts.items():
            gauge.add_metric([queue, instance], count)
    return gauge
