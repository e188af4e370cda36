"""Real workers export to a real OTLP receiver."""

import asyncio
import signal
import subprocess
import sys
import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from jitney import AsyncQueue, TaskExpired, TaskFailed, TaskRejected
from jitney.base.records import Ending, HeldTask, Run
from jitney.base.tracing.provider import Provider
from jitney.monitoring.spans import Spans
from jitney.scheduler import Batch
from support.celery_rig import own_rig, send
from support.collector import PARENT, TRACE, TRACEPARENT, own_collector
from support.servers import free_port
from support.waiting import until

rig, collector = own_rig, own_collector


def context(number, flags="01"):
    return f"00-{number:032x}-{PARENT}-{flags}"


def by_id(spans):
    return {span.attributes["messaging.message.id"]: span for span in spans}


def test_a_task_shows_its_wait_and_its_run_and_a_batch_links_to_its_tasks(rig, collector):
    rig.worker(max_batch_size=3, batch_wait_timeout_ms=60_000)
    queue, began = rig.queue(), time.time_ns()
    tasks = [
        queue.submit(f"sleep:0.05:private{n}", traceparent=context(n), tenant="acme")
        for n in (1, 2, 3)
    ]
    spans, (batch,) = by_id(collector.named("task q", 3)), collector.named("batch q")
    assert batch.links == {span.id for span in spans.values()}
    assert batch.attributes["messaging.batch.message_count"] == 3
    for number, task in enumerate(tasks, 1):
        task.result(60)
        span = spans[task.id]
        wait, run = collector.child(span, "wait q"), collector.child(span, "run q")
        assert (int(span.trace, 16), span.parent, span.failed) == (number, PARENT, False)
        assert began - 5e6 < span.start == wait.start <= wait.end <= run.end < time.time_ns()
        assert (run.start, run.end, run.links) == (wait.end, span.end, {batch.id})
        assert (wait.end - wait.start) / 1e6 == pytest.approx(task.details["queued_ms"], abs=1)
        assert (run.end - run.start) / 1e6 == pytest.approx(task.details["run_ms"], abs=1)
        assert (span.attributes["jitney.tenant"], run.attributes["jitney.instance"]) == (
            "acme",
            "w0/0",
        )
    assert batch.resource["service.name"] == "jitney-worker"
    assert b"private" not in b"".join(collector.bodies).lower()


def test_every_call_of_the_client_carries_the_current_span(rig, collector):
    async def submit_async():
        async with AsyncQueue("q", rig.url) as twin:
            await twin.submit("e")
            await twin.submit_many(["f"])
            assert [output async for output in twin.map(["k"])] == ["K"]

    rig.worker()
    queue = rig.queue()
    with TracerProvider().get_tracer("app").start_as_current_span("work") as current:
        queue.submit("a")
        queue.submit_many(["b", "c"])
        assert list(queue.map(["d"])) == ["D"]
        asyncio.run(submit_async())
        queue.submit("g", id="chosen", traceparent=TRACEPARENT)
        queue.submit("h", id="none", traceparent="")
    queue.submit("i", id="outside")
    parents = {name: span.parent for name, span in by_id(collector.named("task q", 10)).items()}
    assert [parents.pop(name) for name in ("chosen", "none", "outside")] == [PARENT, "", ""]
    assert set(parents.values()) == {f"{current.get_span_context().span_id:016x}"}
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    with pytest.raises(TaskRejected, match="traceparent must be a W3C trace context"):
        queue.submit("j", traceparent="nonsense")


def test_the_wire_the_command_and_celerys_headers_carry_a_context(rig, collector):
    rig.bridged()
    app = rig.producer()
    rig.xadd(input='"a"', id="wire", traceparent=context(1))
    done = rig.cli("submit", "q", '"a"', "--id", "command", "--traceparent", context(2))
    assert done.stdout == '"A"\n'
    for name, headers in {
        "plain": {"traceparent": context(3)},
        "ours": {"traceparent": context(9), "jitney_traceparent": context(4)},
        "second": {"traceparent": context(5), "jitney_traceparent": "nonsense"},
        "invalid": {"traceparent": ["nonsense"]},
    }.items():
        assert send(app, "a", task_id=name, headers=headers).get(60) == "A"
    spans = by_id(collector.named("task q", 6))
    assert spans.pop("invalid").parent == ""
    traces = {name: int(span.trace, 16) for name, span in spans.items()}
    assert traces == {"wire": 1, "command": 2, "plain": 3, "ours": 4, "second": 5}


def test_each_attempt_has_a_span_that_tells_how_it_ended(rig, collector):
    rig.worker(retry_backoff_s=0.01, max_attempts=2)
    queue = rig.queue()
    assert queue.submit("flaky:1", id="flaky", traceparent=TRACEPARENT).result(60) == "FLAKY:1"
    for name, text in {"raise": "raise:private", "exit": "exit"}.items():
        with pytest.raises(TaskFailed):
            queue.submit(text, id=name, traceparent=TRACEPARENT).result(60)
    assert rig.block(queue, id="cancelled", traceparent=TRACEPARENT).cancel()
    rig.await_heartbeat()
    rig.open()

    spans = collector.named("task q", 6)
    told = ("messaging.message.id", "jitney.attempt", "jitney.status", "error.type")
    assert sorted((*map(span.attributes.get, told), span.failed) for span in spans) == [
        ("cancelled", 1, "withdrawn", None, False),
        ("exit", 1, "error", "interrupted", True),
        ("exit", 2, "error", "interrupted", True),
        ("flaky", 1, "retry", "Retry", True),
        ("flaky", 2, "ok", None, False),
        ("raise", 1, "error", "ValueError", True),
    ]
    assert {span.trace for span in [*spans, *collector.named("batch q", 6)]} == {TRACE}
    assert b"private" not in b"".join(collector.bodies)


def test_a_task_that_expires_in_a_worker_has_a_wait_and_no_run(rig, collector):
    worker = rig.worker(batch_wait_timeout_ms=60_000)
    with pytest.raises(TaskExpired):
        rig.queue().submit("a", ttl=2).result(60)
    assert worker.stop() == 0
    assert sorted(span.name for span in collector.spans) == ["task q", "wait q"]
    assert collector.named("task q")[0].attributes["jitney.status"] == "expired"


def test_a_task_that_ends_before_its_start_is_told_still_has_its_spans(collector):
    provider = Provider("test")
    spans, task = Spans(provider), HeldTask(1, 1, b"quick", admitted_at=10.0)
    endings = [Ending(task, b"", Run("w/0", 12.0, 3.0, 1))]
    spans.ran("q", endings)
    spans.started("q", Batch(1, "w/0", {}, "full"))
    spans.published("q", endings)
    provider.close()
    seconds = sorted((span.name, (span.end - span.start) / 1e9) for span in collector.spans)
    assert seconds == [("batch q", 3), ("run q", 3), ("task q", 5), ("wait q", 2)]


def test_in_a_flood_of_large_batches_each_task_is_linked_from_just_one(rig, collector):
    worker = rig.worker(max_batch_size=300, batch_wait_timeout_ms=60_000)
    tasks = rig.queue().submit_many(["a"] * 3000, traceparent=TRACEPARENT)
    assert {task.result(60) for task in tasks} == {"A"}
    spans = collector.named("task q", 3000)
    assert worker.stop() == 0
    links = [batch.links for batch in collector.named("batch q")]
    assert sorted(link for some in links for link in some) == sorted(span.id for span in spans)
    assert [len(some) for some in links] == [300] * 10


def test_a_stopping_worker_exports_the_batch_that_it_cuts_off(rig, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    worker = rig.worker()
    rig.block(rig.queue())
    worker.signal(signal.SIGTERM)
    until(lambda: worker.events("draining"))
    assert worker.stop() == 0
    assert collector.named("task q")[0].attributes["error.type"] == "interrupted"


def test_the_standard_variables_name_the_service_and_sample(rig, collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "embedder")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    worker = rig.worker(max_batch_size=3, batch_wait_timeout_ms=60_000)
    queue = rig.queue()
    tasks = [queue.submit("a", traceparent=one) for one in (None, context(1, "00"), TRACEPARENT)]
    assert [task.result(60) for task in tasks] == ["A"] * 3
    assert worker.stop() == 0
    assert sorted(span.name for span in collector.spans) == ["batch q", "run q", "task q", "wait q"]
    assert {(span.trace, span.resource["service.name"]) for span in collector.spans} == {
        (TRACE, "embedder")
    }


@pytest.mark.parametrize("fault", ["hangs", "is gone"])
def test_a_dead_collector_costs_no_task_and_no_clean_exit(rig, collector, monkeypatch, fault):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "512")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Bearer hunter2")
    collector.answering.clear()
    if fault == "is gone":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    worker, texts = rig.worker(), [f"t{number}" for number in range(2000)]
    assert list(rig.queue().map(texts)) == [text.upper() for text in texts]
    worker.signal(signal.SIGTERM)
    assert worker.process.wait(25) == 0, "the SDK by itself waits for 30 s"
    reasons = [line["reason"] for line in worker.events("tracing_trouble")]
    assert 1 <= sum("Queue full" in reason for reason in reasons) <= 3
    assert all(line.startswith("{") for line in worker.output.splitlines())
    assert "hunter2" not in worker.output


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon", "http/protobuf or grpc, not 'pigeon'"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "no exporter named 'zipkin' is installed"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size must be a positive"),
    ],
)
def test_a_bad_variable_warns_and_the_worker_serves(rig, collector, variable, value, reason):
    worker = rig.worker(environment=rig.environment | {variable: value})
    assert reason in worker.events("tracing_off")[0]["reason"]
    assert rig.queue().submit("a").result(60) == "A"


def test_without_the_extra_a_warning_names_it(rig, collector):
    (rig.folder / "bare").mkdir()
    hide = "import sys; sys.modules['opentelemetry'] = None"
    (rig.folder / "bare/sitecustomize.py").write_text(hide)
    modules = f"{rig.folder / 'bare'}:{rig.environment['PYTHONPATH']}"
    worker = rig.worker(environment=rig.environment | {"PYTHONPATH": modules})
    assert "[tracing] extra" in worker.events("tracing_off")[0]["reason"]
    assert rig.queue().submit("a", traceparent=TRACEPARENT).result(60) == "A"


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_with_tracing_off_a_worker_loads_nothing_of_opentelemetry(rig, collector, variables):
    worker = rig.worker(environment=rig.environment | variables | {"PYTHONVERBOSE": "1"})
    assert rig.queue().submit("a", traceparent=TRACEPARENT).result(60) == "A"
    assert "import 'redis'" in worker.output
    assert "import 'opentelemetry" not in worker.output


def test_the_client_imports_no_more_of_opentelemetry_than_redis_py_does(rig):
    script = (
        "import sys, redis; before = set(sys.modules)\n"
        "import jitney; jitney.Queue('q').submit('a')\n"
        "print([name for name in set(sys.modules) - before if 'opentelemetry' in name])"
    )
    command = [sys.executable, "-P", "-c", script]
    assert subprocess.check_output(command, env=rig.environment, text=True) == "[]\n"
