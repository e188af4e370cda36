"""The access log, request ids, the gateway's metrics, its spans, and its page."""

import http.client
import re
import subprocess
from itertools import takewhile
from urllib.parse import urlsplit

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from jitney.base.tracing.context import read_traceparent
from jitney.config import GatewaySettings
from jitney.gateway.app import create_app
from support.collector import PARENT, TRACE, TRACEPARENT, own_collector
from support.rig import JITNEY
from support.waiting import until

collector = own_collector

SUBMIT = "/queues/{queue}/tasks"


def line_of(gateway, request_id):
    (line,) = until(lambda: [x for x in gateway.events("request") if x["request_id"] == request_id])
    return line


def logged(gateway, response, *fields):
    line = line_of(gateway, response.headers["x-request-id"])
    return tuple(line[field] for field in fields)


def samples(web, name):
    families = text_string_to_metric_families(web.get("/metrics").text)
    every = (sample for family in families for sample in family.samples)
    return [sample for sample in every if sample.name == f"jitney_gateway_{name}"]


def test_a_request_gets_one_line_with_no_input_and_no_key(gateway):
    headers = {"X-Request-Id": "mine-1", "traceparent": TRACEPARENT}
    body = {"input": "sleep:0.05:private"}
    answer = gateway.client("key-of-acme").post(
        "/queues/q/tasks?wait=60", json=body, headers=headers
    )
    assert answer.headers["x-request-id"] == "mine-1"
    line = line_of(gateway, "mine-1")
    assert line.pop("duration_ms") >= 50
    assert line == {
        **{"event": "request", "level": "info", "timestamp": line["timestamp"]},
        **{"method": "POST", "route": SUBMIT, "status": 200, "code": None},
        **{"tenant": "acme", "queue": "q", "request_id": "mine-1", "traceparent": TRACEPARENT},
    }
    assert not re.search("private|key-of", gateway.output, re.IGNORECASE)


def test_the_line_tells_whose_request_it_was_and_why_it_failed(gateway, web):
    acme, fields = gateway.client("key-of-acme"), ("route", "status", "code", "tenant", "queue")
    answers = [
        web.post("/v1/embeddings", json={"model": "a/b", "input": "x"}),
        web.post("/queues/q/tasks", json={"input": "x", "tenant": "t\x1b[2J", "delay": 900}),
        acme.get("/queues/no%C2%9Bne/tasks/1"),
        acme.post("/queues/q/tasks", json={"input": "x" * 100_000}),
        gateway.client("wrong").get("/v1/models"),
        web.get("/nowhere"),
        web.get("/docs/files/swagger-ui.css"),
    ]
    assert [logged(gateway, answer, *fields) for answer in answers] == [
        ("/v1/embeddings", 200, None, None, "a/b"),
        (SUBMIT, 202, None, r"t\x1b[2J", "q"),
        (SUBMIT + "/{id}", 404, "queue_not_found", "acme", r"no\x9bne"),
        (SUBMIT, 413, "body_too_large", "acme", None),
        ("/v1/models", 401, "invalid_api_key", None, None),
        (None, 404, "not_found", None, None),
        ("/docs/files", 200, None, None, None),
    ]


@pytest.mark.parametrize("given", [None, b"", b"x" * 129, b"a b", b"a\tb", "é".encode()])
def test_an_unfit_id_or_context_is_replaced_and_the_task_is_served(gateway, web, given):
    headers = {} if given is None else {"X-Request-Id": given, "traceparent": given}
    answer = web.post("/queues/q/tasks?wait=60", json={"input": "a"}, headers=headers)
    assert answer.json()["output"] == "A"
    assert re.fullmatch("[0-9a-f]{32}", answer.headers["x-request-id"])
    (made,) = logged(gateway, answer, "traceparent")
    assert read_traceparent(made) == made != ""


def test_an_error_that_nothing_catches_has_an_id_and_a_line():
    def broken():
        raise RuntimeError("a bug")

    with capture_logs() as lines:
        recorder = create_app(GatewaySettings())
        recorder.app.get("/broken")(broken)
        with TestClient(recorder, "http://localhost", raise_server_exceptions=False) as web:
            request_id = web.get("/broken").headers["x-request-id"]
    told = [lines[-1][field] for field in ("request_id", "status", "code")]
    assert told == [request_id, 500, "internal_error"]


def test_a_caller_who_leaves_is_not_counted_as_a_failure(shared, gateway, web):
    url = urlsplit(gateway.url)
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=60)
    headers = {"Authorization": "Bearer key-of-acme", "Content-Type": "application/json"}
    body = '{"model": "q", "input": "gate:left"}'
    connection.request("POST", "/v1/embeddings", body, headers | {"X-Request-Id": "left"})
    until(lambda: "gate:left" in shared.seen())
    assert samples(web, "requests_in_flight")[0].value == 2
    connection.close()
    line = line_of(gateway, "left")
    shared.open("left")
    assert (line["status"], line["code"]) == (499, None)


def test_probes_and_scrapes_are_logged_only_if_they_fail(gateway, web):
    quiet = {web.get(path).headers["x-request-id"] for path in ("/healthz", "/metrics")}
    assert logged(gateway, gateway.client().get("/metrics"), "route", "status") == ("/metrics", 401)
    assert not quiet & {line["request_id"] for line in gateway.events("request")}


def test_the_metrics_are_the_operators_and_no_caller_can_add_a_label(
    shared, gateway, start_gateway
):
    own = start_gateway(api_key="operator", tenant_keys="acme=tenant")
    web, acme = own.client("operator"), own.client("tenant")
    refused = acme.get("/metrics")
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "operator_only")
    for number in range(3):
        shared.queue(f"unserved{number}").submit("x")
        acme.post("/queues/q/tasks?wait=60", json={"input": "a"})
        acme.post(f"/queues/unserved{number}/tasks", json={"input": "a"})
        acme.post(f"/queues/unknown{number}/tasks", json={"input": "a"})
        acme.request(("PURGE", "LOCK", "COPY")[number], f"/path{number}")
    until(lambda: len(own.events("request")) == 13)

    def counts(name, *labels):
        return {tuple(map(s.labels.get, labels)): s.value for s in samples(web, name)}

    assert counts("requests_total", "method", "route", "queue", "status") == {
        ("GET", "/metrics", "", "403"): 1,
        ("POST", SUBMIT, "q", "200"): 3,
        ("POST", SUBMIT, "", "202"): 3,
        ("POST", SUBMIT, "", "404"): 3,
        ("_OTHER", "", "", "404"): 3,
    }
    assert counts("request_seconds_count", "route", "queue")[SUBMIT, "q"] == 3


def test_the_page_takes_all_its_files_from_the_gateway_and_needs_no_key(gateway):
    stranger = gateway.client()
    page = stranger.get("/docs").text
    assert "://" not in page
    assert '"validatorUrl": null' in page
    files = re.findall(r'(?:src|href)="(.*?)"', page)
    assert [stranger.get(file).status_code for file in files] == [200] * 3
    assert stranger.get("/docs/files/%2e%2e/core.py").status_code == 401


@pytest.mark.parametrize("headers", [{}, {"traceparent": TRACEPARENT}], ids=["made", "taken"])
def test_one_request_is_one_trace(shared, gateway, start_gateway, collector, headers):
    queue = f"traced{len(headers)}"
    worker, own = shared.worker(f"{queue}=own:vectors"), start_gateway()
    body = {"model": queue, "input": ["private", "b", "c"]}
    answer = own.client().post("/v1/embeddings", json=body, headers=headers)
    assert own.client().get("/healthz").status_code == answer.status_code == 200
    own.close()
    assert worker.stop() == 0

    (request,) = (
        one for one in collector.spans if one.resource["service.name"] == "jitney-gateway"
    )
    assert (request.name, request.parent) == ("POST /v1/embeddings", PARENT if headers else "")
    assert request.attributes["jitney.request_id"] == answer.headers["x-request-id"]
    assert {span.trace for span in collector.spans} == {TRACE if headers else request.trace}
    assert [span.parent for span in collector.named(f"task {queue}")] == [request.id] * 3
    tasks = {span.id for span in collector.named(f"task {queue}")}
    for name in ("wait", "run"):
        assert {span.parent for span in collector.named(f"{name} {queue}")} == tasks
    assert {link for batch in collector.named(f"batch {queue}") for link in batch.links} == tasks
    assert logged(own, answer, "traceparent")[0].startswith(f"00-{request.trace}-{request.id}-")
    assert b"private" not in b"".join(collector.bodies)


def test_with_tracing_off_the_gateway_loads_no_sdk(shared):
    command = [*JITNEY, "gateway", "--port", "0"]
    environment = shared.environment | {"PYTHONVERBOSE": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        told = "".join(takewhile(lambda line: '"event": "listening"' not in line, process.stderr))
        process.terminate()
        process.communicate()
    assert "import 'fastapi'" in told, "which imports OpenTelemetry's API by itself"
    assert "import 'opentelemetry.sdk" not in told


def test_a_name_that_is_not_unicode_is_escaped_in_the_span(gateway, start_gateway, collector):
    web, json = start_gateway().client(), {"Content-Type": "application/json"}
    web.post("/v1/embeddings", content=rb'{"model": "a\ud800", "input": "x"}', headers=json)
    web.post("/queues/q/tasks", content=rb'{"tenant": "b\ud800", "input": "x"}', headers=json)
    (model,), (task,) = collector.named("POST /v1/embeddings"), collector.named(f"POST {SUBMIT}")
    assert model.attributes["messaging.destination.name"] == r"a\ud800"
    assert task.attributes["jitney.tenant"] == r"b\ud800"


def test_a_gateway_that_does_not_trace_passes_the_callers_context_on(shared, web, collector):
    shared.worker("passed=own:vectors")
    header, other = {"traceparent": TRACEPARENT}, f"00-{TRACE}-{'1' * 16}-01"
    for name, fields, headers in [
        ("header", {}, header),
        ("field", {"traceparent": other}, header),
        ("neither", {}, {}),
    ]:
        web.post("/queues/passed/tasks", json={"input": "a", "id": name, **fields}, headers=headers)
    spans = collector.named("task passed", 3)
    parents = {span.attributes["messaging.message.id"]: span.parent for span in spans}
    assert parents == {"header": PARENT, "field": "1" * 16, "neither": ""}


def test_the_keys_can_be_secret_files(shared, start_gateway):
    (secrets := shared.folder / "secrets").mkdir()
    (secrets / "jitney_api_key").write_text("from-a-file\n")
    own = start_gateway(secrets_dir=secrets)
    assert [own.client(key).get("/metrics").status_code for key in (None, "from-a-file")] == [
        401,
        200,
    ]
