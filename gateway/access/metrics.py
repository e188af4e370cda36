"""The gateway's own metrics. Every label has a set of values that no caller can add to."""

from functools import cache

from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder

from .record import RequestRecord

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """Counts and times the requests of one gateway."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ("method", "route", "queue")
        self._requests = Counter(
            "jitney_gateway_requests", "Ended requests.", (*labels, "status"), registry=registry
        )
        self._seconds = Histogram(
            "jitney_gateway_request_seconds",
            "From a request's headers to the end of its answer.",
            labels,
            buckets=_SECONDS,
            registry=registry,
        )
        self.in_flight = 0
        Gauge(
            "jitney_gateway_requests_in_flight", "Requests that have not ended.", registry=registry
        ).set_function(lambda: self.in_flight)
        self._series = cache(self._series_of)

    def count(self, request: RequestRecord) -> None:
        queue = request.queue if request.is_served else ""
        requests, seconds = self._series(request.method, request.route or "", queue, request.status)
        requests.inc()
        seconds.observe(request.seconds)

    def _series_of(self, *labels: object) -> tuple[Counter, Histogram]:
        return self._requests.labels(*labels), self._seconds.labels(*labels[:-1])

    def response(self, accept: str) -> Response:
        encode, kind = choose_encoder(accept)
        return Response(encode(self._registry), media_type=kind)
