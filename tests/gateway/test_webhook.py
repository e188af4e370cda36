"""The built-in webhook, and what the gateway lets reach it."""

import base64
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from standardwebhooks import Webhook as Verifier

from jitney import TaskFailed
from jitney.base.errors import StartError
from jitney.base.records import Ending, HeldTask
from jitney.config import QueueSettings
from jitney.models.remote.refusals import refused
from jitney.models.webhook import Webhook
from jitney.worker.reports import Reports
from support.waiting import until

SECRET = "whsec_" + base64.b64encode(b"\xfb\xff" * 16).decode()


class Receiver(BaseHTTPRequestHandler):
    """Verifies each post. It gives in turn the answers that the body lists, and then 204."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        value, name = Verifier(SECRET).verify(body, dict(self.headers)), self.headers["webhook-id"]
        tries = sum(name == earlier for earlier, _ in self.server.posts)
        self.server.posts.append((name, value))
        answer = [*(value.get("answers") or ()), 204][tries]
        if answer != "hang up":
            self.send_response(answer)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def posts(shared, gateway):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"url=http://127.0.0.1:{server.server_port}/hook"
        environment = shared.environment | {"HOOK_SECRET": SECRET}
        options = "--option", url, "--option", "secret_env=HOOK_SECRET"
        settings = {"retry_backoff_s": 0.01, "max_attempts": 3}
        worker = shared.worker(
            "hook=webhook", *options, environment=environment, wait=False, **settings
        )
        worker.await_serving()
        until(lambda: shared.consumers("hook"))
        yield server.posts
        server.shutdown()


@pytest.fixture(scope="module")
def acme(gateway):
    return gateway.client("key-of-acme")


def test_any_json_is_posted_signed_and_under_one_id_through_its_retries(shared, posts):
    queue, value = shared.queue("hook"), {"answers": [500, "hang up"], "text": "é\n"}
    tasks = [queue.submit(value, id=name) for name in ("é.\n1", "é.\n2")]
    assert [task.result(60) for task in tasks] == [{"status": 204}] * 2
    names = [name for name, posted in posts if posted == value]
    assert (len(names), len(set(names))) == (6, 2)


def test_one_that_is_never_taken_becomes_a_dead_letter(shared, posts):
    with pytest.raises(TaskFailed, match="the receiver answered 404"):
        shared.queue("hook").submit({"answers": [302, 429, 500, 404]}, id="refused").result(60)
    assert [letter.id for letter in shared.admin("hook").dead_letters()] == ["refused"]


def test_a_tenants_chain_runs_and_its_end_is_posted(acme, posts):
    task = {"input": "hi", "id": "mine", "then": ["a/b"], "notify": "hook"}
    state = acme.post("/queues/q/tasks?wait=60", json=task).json()
    assert (state["id"], state["output"], state["queue"]) == ("mine", [2, 0.5], "a/b")
    notice = {"queue": "q", "id": "@acme/mine", "status": "ok", "tenant": "acme"}
    until(lambda: notice | {"output": [2, 0.5]} in [posted for _, posted in posts])


def test_a_jobs_notice_names_its_queue_and_tenant(shared, posts):
    job = shared.queue("q").submit_job(["a"], tenant="acme", notify="hook")
    notice = until(lambda: next((one for _, one in posts if one.get("id") == job.id), None))
    assert (notice["queue"], notice["tenant"], notice["state"]) == ("q", "acme", "done")


@pytest.mark.parametrize("retry_after_s", [None, 0, 30])
def test_by_default_a_refused_notice_is_tried_for_three_days(monkeypatch, retry_after_s):
    settings, consumer = QueueSettings(handler="webhook"), Mock(**{"report.return_value": []})
    failure = refused("failed", "", retry_after_s=retry_after_s)
    reports = Reports(consumer, settings)
    monkeypatch.setattr(random, "uniform", random.Random(0).uniform)
    tasks = (HeldTask(0, 0, attempts=spent) for spent in range(settings.max_attempts - 1))
    reports.end(Ending(task, failure) for task in tasks)
    reports.seal()
    steps = consumer.report.call_args.args[0]
    assert 72 < sum(step.args["delay_ms"] for step in steps) / 3_600_000 < 84


def test_a_tenant_cannot_have_a_notice_of_its_own_signed(shared, acme, web, posts):
    forged = {"queue": "q", "id": "forged", "status": "ok"}
    for path, body in {
        "/queues/hook/tasks": {"input": forged},
        "/queues/hook/batches": {"inputs": [forged]},
        "/queues/q/tasks": {"input": forged, "then": ["a/b", "hook"]},
        "/queues/q/batches": {"inputs": [forged], "then": ["hook"]},
    }.items():
        answer = acme.post(path, json=body)
        assert (answer.status_code, answer.json()["error"]["code"]) == (403, "notify_only")
    assert acme.post("/v1/embeddings", json={"model": "hook", "input": "x"}).status_code == 404
    assert "hook" not in [model["id"] for model in acme.get("/v1/models").json()["data"]]
    # As if it had come before any worker said that the queue is a webhook.
    with pytest.raises(TaskFailed, match="only through notify"):
        shared.queue("hook").submit(forged, id="@acme/early").result(60)
    assert forged not in [posted for _, posted in posts]
    assert web.post("/queues/hook/tasks?wait=60", json={"input": {}}).json()["status"] == "ok"


@pytest.mark.parametrize("route", [{"then": ["q", "typo"]}, {"notify": "typo"}, {"notify": "a b"}])
def test_a_route_to_a_queue_that_no_worker_has_served_is_404(shared, web, route):
    shared.queue("typo").submit(1).cancel()
    error = web.post("/queues/q/tasks", json={"input": "x", **route})
    assert (error.status_code, error.json()["error"]["param"]) == (404, *route)


@pytest.mark.parametrize("then", [["a/b", "a/b"], json.dumps(["a/b", "a/b"])])
def test_a_raw_body_names_its_stages_in_the_query(web, then):
    raw = {"Content-Type": "application/octet-stream"}
    query = {"then": then, "wait": 60}
    state = web.post("/queues/a%2Fb/tasks", content=b"x", headers=raw, params=query).json()
    assert state["output"] == [len("[8, 0.5]"), 0.5]


@pytest.mark.parametrize(
    ("url", "secret", "cause"),
    [
        (None, SECRET, "needs the receiver's URL"),
        ("file:///tmp/x", SECRET, "needs the receiver's URL"),
        ("http://127.0.0.1/hook", "", "HOOK_SECRET is not set"),
        ("http://127.0.0.1/hook", "whsec_hunter-2!", "must be base64"),
        ("http://127.0.0.1/hook", "whsec_" + "hunter22" * 3, "has 18 bytes, and needs at least 24"),
    ],
)
def test_a_bad_option_stops_the_start_and_is_not_quoted(monkeypatch, url, secret, cause):
    monkeypatch.setenv("HOOK_SECRET", secret)
    with pytest.raises(StartError, match=cause) as caught:
        Webhook("hook", QueueSettings(), url, "HOOK_SECRET")
    assert "hunter" not in str(caught.value)
