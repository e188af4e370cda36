"""python -m benchmarks [NAME ...]: print a Markdown table, and fail if a target is missed."""

import sys
from functools import partial

from . import (
    batch_keys,
    beside_mosec,
    bulk,
    cache,
    distance,
    events,
    failures,
    fairness,
    footprint,
    gateway,
    generation,
    generation_shares,
    jobs,
    migration,
    neighbours,
    operations,
    overlap,
    payloads,
    perplexity,
    proxy,
    recovery,
    release,
    rerank,
    scale,
    simulated,
    structured,
    swapping,
    throughput,
    usage,
    ways,
)
from .harness import redis_server

BENCHMARKS = {
    "noop": throughput.noop,
    "mosec": beside_mosec.noop,
    "http": beside_mosec.http,
    "ways": ways.every_way_in,
    "round-trip": throughput.round_trip,
    "release": release.beside_the_release,
    "submits": throughput.single_submits,
    "metrics": throughput.tasks_with_metrics,
    "map-metrics": throughput.rows_with_metrics,
    "rates": throughput.idle_rate_limits,
    "events": events.task_events,
    "simulated": simulated.accelerators,
    "node": simulated.whole_node,
    "large-batches": simulated.large_batches,
    "cache": cache.hits_and_misses,
    "repeats": cache.repeats,
    "hooks": overlap.hooks,
    "async": overlap.async_handler,
    "distance": distance.distant_redis,
    "keys": batch_keys.interleaved_keys,
    "backlogs": scale.backlogs,
    "stalls": scale.stalls,
    "purge-stalls": operations.purge_stalls,
    "failures": failures.burst,
    "usage": usage.many_tenants,
    "migration": migration.million_tasks,
    "estimates": operations.estimates,
    "large-stalls": payloads.large_stalls,
    "kept-results": payloads.kept_results,
    "footprint": footprint.after_rows,
    "task-footprint": footprint.after_tasks,
    "gateway": gateway.worst_cases,
    "proxy": proxy.throughput,
    "proxy-limit": proxy.under_a_rate_limit,
    "flood": fairness.flood,
    "neighbours": partial(neighbours.bad_neighbours, workers=1),
    "fleet-neighbours": partial(neighbours.bad_neighbours, workers=3),
    "weights": partial(neighbours.weights, workers=1),
    "fleet-weights": partial(neighbours.weights, workers=3),
    "latency-target": neighbours.latency_target,
    "embed-target": neighbours.latency_target_of_embed,
    "hand-back": recovery.hand_back,
    "kill": recovery.after_kill,
    "map": bulk.memory,
    "formats": bulk.formats,
    "jobs": jobs.million_rows,
    "beside-job": fairness.beside_a_job,
    "swaps": swapping.simulated,
    "real-swaps": swapping.real,
    "embeddings": throughput.embeddings,
    "rerank": rerank.reranking,
    "generate": generation.mixed,
    "prefix": generation.shared_prefix,
    "generate-urgent": generation_shares.urgent_requests,
    "generate-tenants": generation_shares.long_and_short_requests,
    "structured": structured.cost_per_token,
    "perplexity": perplexity.in_int8,
}


def main(names: list[str]) -> int:
    if unknown := set(names) - BENCHMARKS.keys():
        raise SystemExit(f"no benchmark {min(unknown)!r}; there are {', '.join(BENCHMARKS)}")
    print("| | jitney | baseline | ratio | target |\n|---|---|---|---|---|")
    missed = False
    for name in names or BENCHMARKS:
        with redis_server() as url:
            for *cells, target, met in BENCHMARKS[name](url):
                print(
                    "|", " | ".join([*cells, target + ("" if met else " MISSED")]), "|", flush=True
                )
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
