"""Every benchmark's name, with the most important first."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .figures import Figure
from .harness import Run


class Benchmark(NamedTuple):
    function: str
    """Its module and name. It is imported only where it runs, since some bring torch along."""
    seconds: int
    """About how long it takes on two cores."""

    @property
    def group(self) -> str:
        return self.function.partition(".")[0]

    def load(self) -> Callable[[Run], Iterator[Figure]]:
        name = f"{__package__}.{self.function}"
        function: Callable[[Run], Iterator[Figure]] = pkgutil.resolve_name(name)
        return function

    def method(self) -> str:
        return inspect.getdoc(self.load()) or ""


BENCHMARKS = {
    "engines": Benchmark("peers.engines:embeddings", 110),
    "generation": Benchmark("peers.engines:generation", 110),
    "perplexity": Benchmark("models.perplexity:in_each_type", 40),
    "sampling": Benchmark("models.sampling:large_vocabulary", 50),
    "noop": Benchmark("throughput.noop:against_a_bare_loop", 25),
    "http": Benchmark("throughput.http:beside_mosec", 25),
    "peers-noop": Benchmark("peers.queues:noop", 80),
    "idle": Benchmark("peers.queues:idle", 20),
    "simulated": Benchmark("throughput.simulated:accelerators", 25),
    "generate": Benchmark("models.generation:mixed", 65),
    "ways": Benchmark("throughput.ways:every_way_in", 65),
    "neighbours": Benchmark("fairness.neighbours:bad_neighbours", 105),
    "latency-target": Benchmark("fairness.urgent:beside_a_job", 40),
    "weights": Benchmark("fairness.neighbours:weights", 55),
    "embed-target": Benchmark("fairness.urgent:beside_a_job_of_embed", 30),
    "generate-urgent": Benchmark("fairness.generation:urgent_requests", 45),
    "cache": Benchmark("throughput.cache:hits_and_misses", 35),
    "repeats": Benchmark("throughput.cache:repeats", 10),
    "rerank": Benchmark("models.rerank:reranking", 45),
    "overheads": Benchmark("throughput.noop:overheads", 20),
    "distance": Benchmark("throughput.simulated:distant_redis", 20),
    "proxy": Benchmark("throughput.proxy:against_direct", 45),
    "release": Benchmark("throughput.release:beside_the_release", 60),
    "stalls": Benchmark("limits.stalls:many_tasks", 25),
    "large-stalls": Benchmark("limits.stalls:large_items", 45),
    "failures": Benchmark("limits.tenants:failures", 30),
    "usage": Benchmark("limits.tenants:usage", 5),
    "migration": Benchmark("limits.migration:million_tasks", 75),
    "formats": Benchmark("throughput.files:formats", 120),
    "map": Benchmark("throughput.files:memory", 135),
    "backlogs": Benchmark("limits.backlogs:deep_and_wide", 70),
    "peers-simulated": Benchmark("peers.queues:simulated", 80),
    "peers-embeddings": Benchmark("peers.queues:embeddings", 140),
    "structured": Benchmark("models.sampling:json_schema", 35),
    "prefix": Benchmark("models.generation:shared_prefix", 110),
    "proxy-limit": Benchmark("throughput.proxy:under_a_rate_limit", 55),
    "purge-stalls": Benchmark("limits.backlogs:purge", 60),
    "gateway": Benchmark("limits.gateway:worst_bodies", 100),
    "open-loop": Benchmark("peers.queues:open_loop", 210),
    "latency-curve": Benchmark("throughput.simulated:latency_curve", 95),
    "gpu-embeddings": Benchmark("gpu.comparisons:embeddings", 0),
    "gpu-generate": Benchmark("gpu.comparisons:generate", 0),
    "gpu-prefix": Benchmark("gpu.comparisons:prefix", 0),
    "gpu-sampling": Benchmark("gpu.comparisons:sampling", 0),
}
GROUPS = sorted({benchmark.group for benchmark in BENCHMARKS.values()})


def choose(names: Sequence[str], group: str | None) -> list[str]:
    """The named benchmarks, or else all of the group, or else all that need no GPU.

    Within a group, a name may leave out the group's own, as `noop` does for `peers-noop`.
    """
    if not names:
        groups = {group} if group else set(GROUPS) - {"gpu"}
        return [name for name, benchmark in BENCHMARKS.items() if benchmark.group in groups]
    chosen = [full if (full := f"{group}-{name}") in BENCHMARKS else name for name in names]
    if unknown := [name for name in chosen if name not in BENCHMARKS]:
        raise LookupError(f"there is no benchmark or contender {unknown[0]!r}; --list names them")
    return chosen
