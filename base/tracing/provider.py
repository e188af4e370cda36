"""OpenTelemetry's SDK, set up by the standard OTEL_ variables."""

import logging
import math
import os
import threading
import time
from functools import lru_cache
from importlib.metadata import entry_points

import structlog
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..version import VERSION

_MAX_UNSENT_SPANS = 16_384
"""The SDK's own default is too few for the spans of one request with 2,048 texts."""
_MAX_LINKS = 4096
"""A batch's span links to each of its tasks, and the SDK's own default would keep only 128."""
_LAST_EXPORT_S = 2.0
_WARN_EVERY_S = 30.0
_PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_PROPAGATOR = TraceContextTextMapPropagator()


class Provider:
    """A server's tracer, which is not the process's global one.

    Ending a span only puts it in a bounded queue. A thread exports it, or drops it if it cannot.
    """

    def __init__(self, service: str) -> None:
        logging.getLogger("opentelemetry").addHandler(_Warnings(logging.WARNING))
        defaults = Resource.create({"service.name": service, "service.version": VERSION})
        resource = defaults.merge(OTELResourceDetector().detect())
        limits = SpanLimits(max_links=_unless_set("OTEL_SPAN_LINK_COUNT_LIMIT", _MAX_LINKS))
        self._sdk = TracerProvider(resource=resource, shutdown_on_exit=False, span_limits=limits)
        max_unsent = _unless_set("OTEL_BSP_MAX_QUEUE_SIZE", _MAX_UNSENT_SPANS)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            exporter = _exporter(name.strip().lower())
            self._sdk.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=max_unsent))
        self.tracer = self._sdk.get_tracer("jitney", VERSION)

    def close(self) -> None:
        """Export what is left, but wait only briefly for a collector that does not answer."""
        closing = threading.Thread(target=self._sdk.shutdown, name="jitney-spans", daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_S)


@lru_cache(256)
def parent_context(traceparent: str) -> Context:
    """A span that starts in this context is a child of `traceparent`, or a root if that is ""."""
    return _PROPAGATOR.extract({"traceparent": traceparent})


def _unless_set(variable: str, default: int) -> int | None:
    """Our default for one of the SDK's limits, or None, which makes it read the variable."""
    return None if os.environ.get(variable) else default


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf").strip()
        if protocol not in _PROTOCOLS:
            raise ValueError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol!r}")
        name = _PROTOCOLS[protocol]
    for installed in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = installed.load()()
        return exporter
    package = f"opentelemetry-exporter-{name.replace('_', '-')}"
    raise ValueError(f"no exporter named {name!r} is installed; its package may be {package}")


class _Warnings(logging.Handler):
    """Passes the SDK's warnings on to our log. Each kind is told at most once in a while."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._told_at: dict[tuple[str, int], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        kind, now = (record.pathname, record.lineno), time.monotonic()
        if now - self._told_at.get(kind, -math.inf) >= _WARN_EVERY_S:
            self._told_at[kind] = now
            # That module would quote a malformed OTLP header, which usually holds a key.
            is_secret = record.name == "opentelemetry.util.re"
            reason = str(record.msg).removesuffix(": %s") if is_secret else record.getMessage()
            structlog.get_logger().warning("tracing_trouble", reason=reason)
