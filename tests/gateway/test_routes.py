"""The task routes and the guard, before scripted handlers."""

import asyncio
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit

import psutil
import pytest

from support.waiting import until

MAX_BYTES = 100_000


def fault(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


def events(web, path, last=None):
    with web.stream("GET", path, headers={"Last-Event-ID": last} if last else {}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        fields = {}
        for line in response.iter_lines():
            if line:
                name, _, fields[name] = line.partition(": ")
            elif "event" in fields:
                yield fields["event"], fields.get("id"), json.loads(fields["data"])
                fields = {}


def test_a_waiting_task_tells_its_place_and_an_ended_one_does_not(web, shared):
    queue = shared.queue("unserved")
    queue.submit_many(range(500), tenant="flood")
    path = f"/queues/unserved/tasks/{queue.submit_many(range(10), tenant='small')[-1].id}"
    state = web.get(path).json()
    assert (state["status"], state["ahead"], state["wait_s"]) == ("waiting", 9, None)
    web.delete(path)
    assert not {"ahead", "wait_s"} & web.get(path).json().keys()


def test_result_ttl_shortens_the_stay_of_a_result(web, shared):
    answer = web.post("/queues/q/tasks?wait=30", json={"input": "a", "result_ttl": 50}).json()
    assert 0 < shared.inside().task_expiry_s(answer["id"].encode()) <= 50


def raw_post(path, body):
    """A request's bytes, for callers that need a socket of their own."""
    data = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key-of-operator\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n"
        "Connection: close\r\n\r\n"
    )
    return head.encode() + data


def address(gateway):
    return "127.0.0.1", urlsplit(gateway.url).port


def test_a_task_is_submitted_awaited_and_fetched(web):
    done = web.post("/queues/q/tasks?wait=60", json={"input": "héllo"})
    assert done.status_code == 200
    assert done.json().items() >= {"status": "ok", "output": "HÉLLO", "attempts": 1}.items()
    assert web.get(done.headers["location"]).json() == done.json()

    failed = web.post("/queues/q/tasks?wait=60", json={"input": "raise"}).json()
    assert (failed["status"], failed["code"]) == ("error", "handler_error")
    assert (failed["error_type"], failed["error"]) == ("ValueError", "cannot serve raise")
    assert "obey" in failed["traceback"]


def test_a_task_outlasts_its_wait_and_can_be_cancelled(web):
    later = web.post("/queues/q/tasks?wait=0.01", json={"input": "x", "delay": 600})
    assert (later.status_code, later.json()["status"]) == (202, "delayed")
    path = later.headers["location"]
    assert web.get(path, params={"wait": 0.01}).status_code == 202
    assert web.delete(path).json()["status"] == web.get(path).json()["status"] == "cancelled"


def test_every_option_reaches_admission_and_names_may_hold_slashes(shared, web):
    options = {"id": "docs/1 %2F é?", "reply_to": "me", "priority": "low", "tenant": "t", "size": 3}
    options |= {"batch_key": "k", "instance": "w0/0", "ttl": 600, "delay": 0, "streaming": False}
    done = web.post("/queues/a%2Fb/tasks?wait=60", json={"input": "abc", **options})
    assert done.json().items() >= {"id": options["id"], "batch_size": 3}.items()
    assert web.get(done.headers["location"]).json()["output"] == [3, 0.5]
    assert shared.results(1, "me", "a/b")[0]["id"] == options["id"]

    assert web.post("/queues/a%2Fb/tasks", json={"input": "abc", **options}).status_code == 200
    other = web.post("/queues/a%2Fb/tasks", json={"input": "other", **options})
    assert fault(other) == (409, "id_conflict")
    late = web.post("/queues/q/tasks?wait=60", json={"input": "x", "ttl": 0.001, "delay": 0.05})
    assert late.json()["status"] == "expired"


def test_a_batch_answers_in_order_and_a_bad_input_fails_alone(web):
    done = web.post("/queues/q/batches?wait=60", json={"inputs": ["a", "refuse", 2**70, "b"]})
    assert done.status_code == 207
    assert [(task["status"], task.get("output")) for task in done.json()["tasks"]] == [
        ("ok", "A"),
        ("error", None),
        ("rejected", None),
        ("ok", "B"),
    ]
    inputs = [f"n{number}" for number in range(1200)]
    sent = web.post("/queues/q/batches", json={"inputs": inputs, "delay": 0.2}).json()["tasks"]
    assert web.get(f"/queues/q/tasks/{sent[-1]['id']}?wait=60").json()["output"] == "N1199"


@pytest.mark.parametrize(
    ("body", "code", "named"),
    [
        ('{"input": ', "invalid_json", "character 10"),
        ("{}", "invalid_request", "input"),
        ('{"input": 1, "prio": "high"}', "unsupported_parameter", "prio"),
        ('{"input": 1, "size": 33}', "invalid_task", "max_batch_size 32"),
        ('{"input": 1, "ttl": NaN}', "invalid_task", "ttl"),
        ('{"input": "\\ud800"}', "invalid_task", "cannot be sent"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(web, body, code, named):
    refused = web.post(
        "/queues/q/tasks", content=body, headers={"Content-Type": "application/json"}
    )
    assert fault(refused) == (400, code)
    assert named in refused.json()["error"]["message"]


def test_events_resume_after_the_last_one_that_was_read(shared, web):
    body = {"input": "one two gate:events three", "stream": True}
    path = web.post("/queues/spell/tasks", json=body).headers["location"] + "/events"
    first = events(web, path)
    assert next(first) == ("chunk", "0-1", "ONE")
    first.close()
    rest = events(web, path, "0-1")
    assert next(rest) == ("chunk", "0-2", "TWO")
    shared.open("events")
    *chunks, (name, last, result) = rest
    assert chunks == [("chunk", "0-3", "GATE:EVENTS"), ("chunk", "0-4", "THREE")]
    assert (name, result["output"]) == ("result", body["input"].upper())
    assert web.get(path, headers={"Last-Event-ID": last}).status_code == 204


def test_events_tell_of_a_restart_live_and_on_resuming(shared, web):
    sent = web.post("/queues/parrot/tasks", json={"input": "again", "stream": True})
    path = sent.headers["location"] + "/events"
    live = events(web, path)
    assert next(live) == ("chunk", "0-1", "a")
    shared.open("again")
    for reading in (live, events(web, path, "0-1")):
        assert list(reading)[:-1] == [
            ("restart", "0-0", None),
            ("chunk", "1-1", "a"),
            ("chunk", "1-2", "b"),
        ]


def test_a_task_that_does_not_stream_has_one_event(web):
    path = web.post("/queues/q/tasks", json={"input": "x", "delay": 0.1}).headers["location"]
    [(name, _, result)] = events(web, path + "/events")
    assert (name, result["output"]) == ("result", "X")


def test_tenants_cannot_reach_each_others_tasks_or_streams(shared, gateway, web):
    acme, globex = gateway.client("key-of-acme"), gateway.client("key-of-globex")
    held = {"delay": 600, "stream": True}
    named = acme.post("/queues/q/tasks", json={"input": "a", "id": "doc", **held}).json()["id"]
    given = acme.post("/queues/q/batches", json={"inputs": ["a"], **held}).json()["tasks"][0]["id"]
    assert shared.waiting_by_tenant()[b"acme"] == 2
    for task_id in (named, given, f"@acme/{named}", f"../@acme/{named}"):
        path = f"/queues/q/tasks/{quote(task_id, safe='')}"
        for response in (globex.get(path), globex.delete(path), globex.get(path + "/events")):
            assert fault(response) == (404, "task_not_found")

    own = globex.post("/queues/q/tasks?wait=60", json={"input": "raise", "id": "doc"}).json()
    assert (own["id"], own["status"], "traceback" in own) == ("doc", "error", False)
    globex.post("/queues/q/tasks?wait=60", json={"input": "g", "reply_to": "@acme/inbox"})
    assert [name for name in shared.inside().reply_streams() if name.endswith("/inbox")] == [
        "@globex/@acme/inbox"
    ]
    posing = globex.post("/queues/q/tasks", json={"input": "g", "tenant": "acme"})
    assert fault(posing) == (403, "wrong_tenant")

    assert web.get("/queues/q/tasks/@acme%2Fdoc").json()["status"] == "delayed"
    for task_id in (named, given):
        assert acme.delete(f"/queues/q/tasks/{task_id}").json()["status"] == "cancelled"


def test_only_health_and_the_description_need_no_key(gateway):
    for key in (None, "wrong"):
        stranger = gateway.client(key)
        assert fault(stranger.get("/v1/models")) == (401, "invalid_api_key")
        assert fault(stranger.post("/queues/q/tasks", json={"input": 1}))[0] == 401
        for path in ("/healthz", "/docs", "/openapi.json"):
            assert stranger.get(path).status_code == 200
    assert "key-of" not in gateway.output


def test_an_oversized_body_is_refused_before_it_is_sent(gateway, web):
    connection = http.client.HTTPConnection(*address(gateway), timeout=60)
    headers = {"Authorization": "Bearer key-of-acme", "Content-Length": str(MAX_BYTES + 1)}
    connection.request("POST", "/queues/q/tasks", headers=headers)
    assert connection.getresponse().status == 413
    connection.close()

    as_json = {"Content-Type": "application/json"}
    chunked = web.post("/queues/q/tasks", content=iter([b" " * MAX_BYTES, b"{}"]), headers=as_json)
    assert fault(chunked) == (413, "body_too_large")
    assert fault(web.post("/queues/q/tasks", data={"input": "x"})) == (415, "not_json")


def test_unknown_names_leave_nothing_behind(shared, gateway, web):
    def footprint():
        process = psutil.Process(gateway.process.pid)
        return process.num_threads() + process.num_fds()

    before = footprint()
    for number in range(60):
        missing = web.post(f"/queues/nowhere{number}/tasks", json={"input": 1})
        assert fault(missing) == (404, "queue_not_found")
    assert fault(web.get("/queues/no%20such%7B/tasks/1")) == (404, "queue_not_found")
    assert fault(web.get("/v1/models/nowhere")) == (404, "model_not_found")
    assert fault(web.get("/nowhere")) == (404, "not_found")
    assert shared.redis.keys("*nowhere*") == []
    assert footprint() < before + 10


def test_a_post_to_an_unknown_route_is_not_found_whatever_its_type(web):
    assert fault(web.post("/nowhere", data={"input": "x"})) == (404, "not_found")
    assert fault(web.post("/v1/models")) == (405, "method_not_allowed")
    paths = web.get("/openapi.json").json()["paths"]
    for path, methods in paths.items():
        if kinds := methods.get("post", {}).get("requestBody", {}).get("content"):
            code = "not_json" if "application/json" in kinds else "not_a_form"
            assert fault(web.post(path.format(queue="q"), content="{}")) == (415, code)


def test_a_queue_that_no_worker_has_served_takes_tasks_but_is_no_model(shared, start_gateway):
    shared.queue("typo").submit("x")
    web = start_gateway().client()
    assert web.post("/queues/typo/tasks", json={"input": "x"}).status_code == 202
    assert "typo" not in web.get("/v1/models").text
    assert fault(web.get("/v1/models/typo")) == (404, "model_not_found")
    for route, fields in {
        "embeddings": {"input": "x"},
        "completions": {"prompt": "x"},
        "chat/completions": {"messages": [{"role": "user", "content": "x"}]},
    }.items():
        refused = web.post(f"/v1/{route}", json={"model": "typo", **fields})
        assert fault(refused) == (404, "model_not_found")

    shared.inside("typo").lose_queue()
    assert fault(web.post("/queues/typo/tasks", json={"input": "x"})) == (404, "queue_not_found")
    shared.worker("typo=support.handlers:echo").stop()
    assert web.get("/v1/models/typo").status_code == 200
    assert "typo" in web.get("/v1/models").text


def test_a_reader_that_stalls_gets_every_piece_when_it_goes_on(shared, web):
    body = {"model": "pour", "prompt": ["a", "b"], "stream": True}
    body["stream_options"] = {"include_usage": True}
    with web.stream("POST", "/v1/completions", json=body) as response:
        until(lambda: shared.admin("pour").ended_so_far() == 2)
        *pieces, _, done = (line[6:] for line in response.iter_lines() if line.startswith("data"))
    text = "".join(json.loads(piece)["choices"][0]["text"] for piece in pieces)
    assert (text, done) == ("".join(f"{n:010}" * 1000 for n in range(800)) * 2, "[DONE]")


def test_five_hundred_requests_wait_at_once(shared, gateway, web):
    shared.block(shared.queue(), "crowd")

    async def call(number):
        reader, writer = await asyncio.open_connection(*address(gateway))
        writer.write(raw_post("/queues/q/tasks?wait=300", {"input": f"c{number}"}))
        answer = await reader.read()
        writer.close()
        return json.loads(answer.partition(b"\r\n\r\n")[2])["output"]

    def release():
        until(lambda: shared.figures().waiting == 500)
        assert web.post("/queues/spell/tasks?wait=60", json={"input": "x"}).status_code == 200
        shared.open("crowd")

    async def crowd():
        return await asyncio.gather(asyncio.to_thread(release), *map(call, range(500)))

    assert asyncio.run(crowd())[1:] == [f"C{number}" for number in range(500)]


@pytest.fixture(scope="module")
def idle(shared):
    """A queue whose worker has come and gone."""
    shared.worker("idle=support.handlers:echo").stop()


@pytest.mark.parametrize(
    ("path", "body", "left"),
    [
        ("/v1/embeddings", {"input": ["a", "b"]}, 0),
        ("/v1/completions", {"prompt": ["a", "b"], "stream": True}, 0),
        ("/queues/idle/batches?wait=300", {"inputs": ["a", "b"]}, 2),
    ],
)
def test_leaving_cancels_only_on_openais_routes(shared, gateway, web, idle, path, body, left):
    with socket.create_connection(address(gateway)) as caller:
        caller.sendall(raw_post(path, body if left else body | {"model": "idle"}))
        until(lambda: shared.figures("idle").waiting == 2)
    assert web.get("/v1/models/idle").status_code == 200
    until(lambda: shared.figures("idle").waiting == left)


def test_with_no_key_no_worker_a_full_queue_no_redis_and_then_a_stop(
    rig, start_gateway, monkeypatch
):
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0.1")
    rig.worker(max_queue_size=2).stop()
    gateway = start_gateway(rig)
    web = gateway.client()
    assert fault(web.get("/v1/models", headers={"Host": "shop.test"})) == (403, "wrong_host")

    assert fault(web.post("/v1/embeddings", json={"model": "q", "input": ["a"] * 3}))[0] == 429
    until(lambda: rig.figures().waiting == 0, what="the admitted part to be cancelled")
    part = web.post("/queues/q/batches", json={"inputs": ["a", "b", "c"]})
    assert (part.status_code, part.headers["retry-after"]) == (207, "1")
    assert [task["status"] for task in part.json()["tasks"]] == ["waiting", "waiting", "rejected"]
    full = web.post("/queues/q/tasks", json={"input": "d"})
    assert (*fault(full), full.headers["retry-after"]) == (429, "queue_full", "1")

    rig.main.kill()
    for queue in ("q", "other"):
        down = web.post(f"/queues/{queue}/tasks", json={"input": "e"})
        assert fault(down) == (503, "redis_unavailable")
    assert web.get("/healthz").status_code == 200
    rig.main.start()
    assert web.post("/queues/q/tasks", json={"input": "f"}).status_code == 202

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(web.post, "/queues/q/tasks?wait=300", json={"input": "g"})
        until(lambda: rig.figures().waiting == 2)
        gateway.process.terminate()
        assert (waiting.result().status_code, waiting.result().json()["status"]) == (202, "waiting")
    assert gateway.process.wait(60) == 0
