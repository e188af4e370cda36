"""python -m benchmarks.latency_plot FILE: latency against throughput, for several settings.

Arrivals are Poisson and open-loop, and latency counts from when a task should have been sent.
"""

import statistics
import sys

from matplotlib.figure import Figure

from jitney import Queue, Task

from .harness import redis_server, worker
from .peers import poisson

_SECONDS = 2.5
_RATES = (20, 100, 300, 600, 850, 1500, 2500, 3500, 4500, 5000)
_SETTINGS = ((8, 0), (64, 0), (64, 5), (64, 25))


def _measure(client: Queue, rate: int) -> tuple[float, float, float]:
    """Tasks served a second, the median latency in ms, and the device's busy share."""
    offsets = poisson.offsets(rate, _SECONDS, seed=rate)

    def finish(task: Task) -> Task:
        task.result()
        return task

    tasks, latencies = poisson.drive(offsets, range(len(offsets)), client.submit_many, finish)
    seconds = offsets[-1] + latencies[-1]
    busy_s = sum(0.008 / task.details["batch_size"] + 0.00005 for task in tasks)
    return len(tasks) / seconds, 1000 * statistics.median(latencies), 100 * busy_s / seconds


def main(file: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    latency, busy = figure.subplots(1, 2)
    for size, wait_ms in _SETTINGS:
        flags = ("--max-batch-size", str(size), "--batch-wait-timeout-ms", str(wait_ms))
        capacity = size / (0.008 + 0.00005 * size)
        with (
            redis_server() as url,
            worker(url, "q", "benchmarks.handlers:accelerator", *flags),
            Queue("q", url) as client,
        ):
            client.submit(0).result()
            points = [_measure(client, rate) for rate in _RATES if rate < capacity]
        served, medians, shares = zip(*points, strict=True)
        label = f"batch {size}, wait {wait_ms} ms"
        print(label, [tuple(round(value) for value in point) for point in points])
        latency.plot(served, medians, marker="o", label=label)
        busy.plot(served, shares, marker="o")
    for axes, name in ((latency, "median latency, ms"), (busy, "device busy, %")):
        axes.set(xlabel="tasks served a second", ylabel=name, xscale="log", ylim=(0, None))
        axes.grid(alpha=0.3)
    latency.legend()
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
