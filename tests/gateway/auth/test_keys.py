"""Keys that are made and revoked while gateways run, and the limits that they carry."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from jitney.broker.gateway import api_keys
from jitney.broker.redis.connection import Connection
from support.layout import all_stored_for_api_keys
from support.waiting import until

EMBED = {"model": "a/b", "input": "text"}
CHAT = {"messages": [{"role": "user", "content": "hello"}]}
PRIORITY, VERSION = "X-Jitney-Priority", "X-Jitney-Model-Version"


def create(rig, *args):
    done = rig.cli("key", "create", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def status_for(gateway, made):
    return gateway.client(made["key"]).get("/v1/models").status_code


def upload(web, model):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings"}
    file = json.dumps(line | {"body": EMBED | {"model": model}}).encode()
    return web.post("/v1/files", files={"file": file}, data={"purpose": "batch"}).json()["id"]


def create_batch(web, model, **headers):
    body = {"endpoint": "/v1/embeddings", "completion_window": "24h"}
    body["input_file_id"] = upload(web, model)
    return web.post("/v1/batches", json=body, headers=headers)


def ended(web, batch):
    path = f"/v1/batches/{batch['id']}"
    until(lambda: web.get(path).json()["status"] == "completed")
    return web.get(path).json()


@pytest.fixture(scope="module")
def narrow(shared, gateway):
    """A key of acme that reaches only the queue q."""
    return gateway.client(create(shared, "acme", "--queue", "q")["key"])


@pytest.fixture(scope="module")
def keys(shared, gateway):
    made = {limit: create(shared, "acme", "--max-priority", limit) for limit in ("high", "low")}
    made |= {"default": create(shared, "acme"), "tenant_keys": {"key": "key-of-acme"}}
    made["operator"] = {"key": "key-of-operator"}
    return {name: gateway.client(one["key"]) for name, one in made.items()}


@pytest.fixture
def paused(shared, gateway):
    """The queue a/b keeps its tasks waiting. This lists their priorities."""

    def priorities():
        listed = shared.cli("task", "list", "a/b").stdout
        return [json.loads(line)["priority"] for line in listed.splitlines()]

    shared.admin("a/b").pause(True)
    yield priorities
    shared.admin("a/b").pause(False)
    until(lambda: shared.is_idle("a/b"))


def test_a_new_key_acts_as_its_tenant_at_once(shared, gateway, web):
    own = gateway.client(create(shared, "initech")["key"])
    assert own.post("/queues/q/tasks", json={"input": "a", "id": "doc"}).status_code in (200, 202)
    assert web.get("/queues/q/tasks/@initech%2Fdoc?wait=60").json()["output"] == "A"


def test_a_gateway_without_api_key_accepts_no_stored_key(shared, start_gateway):
    assert status_for(start_gateway(tenant_keys="ui=A"), create(shared, "ui")) == 401


def test_redis_holds_only_a_hash(shared):
    key = create(shared, "acme")["key"]
    stored = all_stored_for_api_keys(shared.redis)
    assert api_keys.digest_of(key) in stored
    assert key.removeprefix(api_keys.PREFIX) not in stored


def test_the_list_has_a_keys_limits_and_not_the_key(shared):
    made = create(shared, "listed", "--queue", "a", "--queue", "b", "--max-priority", "low")
    lines = map(json.loads, shared.cli("key", "list").stdout.splitlines())
    (listed,) = [line for line in lines if line["tenant"] == "listed"]
    assert listed.pop("created_at").endswith("Z")
    limits = {"queues": ["a", "b"], "max_priority": "low"}
    assert listed == {"id": made["id"], "tenant": "listed", **limits}


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["create", "a/b"], "1 to 64 letters"),
        (["create", ""], "1 to 64 letters"),
        (["create", "acme", "--queue", "a b"], "a queue name"),
        (["create", "acme", "--max-priority", "urgent"], "urgent"),
        (["revoke", "jitney_secret"], "no key has that id"),
    ],
)
def test_a_wrong_command_says_why(shared, args, told):
    done = shared.cli("key", *args)
    assert (bool(done.returncode), done.stdout) == (True, "")
    assert told in done.stderr
    assert "jitney_secret" not in done.stderr


def test_a_revoked_key_stops_working_within_2_s_on_every_gateway(shared, gateway, start_gateway):
    gateways = gateway, start_gateway(api_key="another")
    made, other = create(shared, "acme"), create(shared, "acme")
    assert [status_for(one, made) for one in gateways] == [200, 200]
    assert shared.cli("key", "revoke", made["id"]).returncode == 0
    time.sleep(2)  # This is the promise, and no wait for a condition.
    assert [status_for(one, made) for one in gateways] == [401, 401]
    assert [status_for(one, other) for one in gateways] == [200, 200]


def test_a_gateway_that_has_missed_many_changes_still_learns_of_a_revocation(rig):
    (_, first), *others = [api_keys.new_key(f"t{n}", None, "normal") for n in range(1500)]
    with closing(Connection(rig.url)) as redis, closing(api_keys.StoredKeys(rig.url, 0)) as copy:
        redis.call(api_keys.store(first))
        copy.update()
        assert copy.find(first.digest) == first
        redis.pipeline([api_keys.revoke(first), *(api_keys.store(one) for _, one in others)])
        copy.update()
    assert set(copy.by_id.values()) == {one for _, one in others}


def test_a_gateway_forgets_the_keys_that_redis_has_lost(rig):
    create(rig, "acme")
    with closing(api_keys.StoredKeys(rig.url, 0)) as copy:
        copy.update()
        rig.redis.flushall()
        copy.update()
    assert not copy.by_id


def test_a_key_is_revoked_while_redis_is_full(rig):
    made = create(rig, "acme")
    rig.redis.config_set("maxmemory", 1)
    assert rig.cli("key", "revoke", made["id"]).returncode == 0
    assert rig.cli("key", "list").stdout == ""


def test_a_stored_key_is_not_trusted_while_redis_is_down(rig, start_gateway):
    rig.main = rig.server()
    gateway, made = start_gateway(rig, api_key="op", redis_url=rig.url), create(rig, "acme")
    own = gateway.client(made["key"])
    assert own.get("/metrics").json()["error"]["code"] == "operator_only"  # It needs no Redis.
    rig.main.kill()
    until(lambda: own.get("/metrics").json()["error"]["code"] == "redis_unavailable")


def test_a_flood_of_wrong_keys_costs_redis_five_commands_a_second(rig, start_gateway):
    gateway, made = start_gateway(rig, api_key="op"), create(rig, "acme")
    assert status_for(gateway, made) == 200
    web, wrong = gateway.client(), [f"jitney_{n:064x}" if n % 2 else str(n) for n in range(400)]

    def ask(key):
        return web.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code

    began, before = time.monotonic(), rig.redis.info("stats")["total_commands_processed"]
    with ThreadPoolExecutor(50) as threads:
        assert set(threads.map(ask, wrong)) == {401}
    commands = rig.redis.info("stats")["total_commands_processed"] - before
    assert commands <= 5 * (time.monotonic() - began) + 2


def test_the_models_of_a_key_are_its_own_queues(narrow, web):
    assert len(web.get("/v1/models").json()["data"]) > 1
    assert [one["id"] for one in narrow.get("/v1/models").json()["data"]] == ["q"]


def test_a_key_reaches_its_own_queue_and_may_chain_to_it(narrow):
    body = {"input": "stage:a", "then": ["q"], "notify": "q"}
    assert narrow.post("/queues/q/tasks?wait=60", json=body).json()["output"] == "stage:a++"


TO_ANOTHER_QUEUE = [
    ("POST", "/queues/OTHER/tasks", {"input": 1}),
    ("POST", "/queues/OTHER/tasks", b"a file"),
    ("POST", "/queues/OTHER/batches", {"inputs": [1]}),
    ("GET", "/queues/OTHER/tasks/id", None),
    ("DELETE", "/queues/OTHER/tasks/id", None),
    ("GET", "/queues/OTHER/tasks/id/events", None),
    ("POST", "/queues/q/tasks", {"input": "a", "then": ["q", "OTHER"]}),
    ("POST", "/queues/q/tasks", {"input": "a", "notify": "OTHER"}),
    ("POST", "/queues/q/tasks?then=OTHER", b"a file"),
    ("POST", "/queues/q/batches", {"inputs": ["a"], "notify": "OTHER"}),
    ("GET", "/v1/models/OTHER", None),
    ("POST", "/v1/embeddings", {"model": "OTHER", "input": "a"}),
    ("POST", "/v1/completions", {"model": "OTHER", "prompt": "a"}),
    ("POST", "/v1/chat/completions", {"model": "OTHER", **CHAT}),
    ("POST", "/v1/responses", {"model": "OTHER", "input": "a"}),
    ("POST", "/v1/messages", {"model": "OTHER", **CHAT}),
    ("POST", "/v1/messages/count_tokens", {"model": "OTHER", **CHAT}),
    ("POST", "/v1/rerank", {"model": "OTHER", "query": "a", "documents": ["b"]}),
    ("POST", "/v2/rerank", {"model": "OTHER", "query": "a", "documents": ["b"]}),
    ("POST", "/v1/audio/transcriptions", "form"),
]


def test_every_route_that_names_a_queue_is_tried_with_another(web):
    tested_apart = "/healthz", "/v1/files", "/v1/batches"
    routes = {
        (method.upper(), path.format(queue="OTHER", model="OTHER", id="id"))
        for path, methods in web.get("/openapi.json").json()["paths"].items()
        if path != "/v1/models" and not path.startswith(tested_apart)
        for method in methods
    }
    assert routes
    untried = routes - {(method, path) for method, path, _ in TO_ANOTHER_QUEUE}
    assert not untried, "add these to TO_ANOTHER_QUEUE"


@pytest.mark.parametrize("other", ["spell", "never-served"])
@pytest.mark.parametrize(("method", "path", "body"), TO_ANOTHER_QUEUE)
def test_no_route_takes_a_key_to_another_queue(narrow, web, method, path, body, other):
    assert web.get("/v1/models/spell").status_code == 200  # The gateway has a client for it now.
    if body == "form":
        sent = {"files": {"file": b"sound"}, "data": {"model": other}}
    elif isinstance(body, bytes):
        sent = {"content": body, "headers": {"Content-Type": "image/png"}}
    else:
        sent = {"json": json.loads(json.dumps(body).replace("OTHER", other))}
    answer = narrow.request(method, path.replace("OTHER", other), **sent)
    assert (answer.status_code, answer.json()["error"]["code"]) == (403, "wrong_queue")


def test_a_key_cannot_make_a_batch_for_another_queue(narrow):
    assert create_batch(narrow, "a/b").json()["error"]["code"] == "wrong_queue"


def test_a_key_sees_nothing_of_its_tenants_batches_on_other_queues(narrow, keys):
    wide = keys["default"]
    batch = ended(wide, create_batch(wide, "a/b").json())
    own, file = f"/v1/batches/{batch['id']}", f"/v1/files/{batch['output_file_id']}"
    asks = [("GET", own), ("POST", f"{own}/cancel")]
    asks += [("GET", file), ("GET", f"{file}/content"), ("DELETE", file)]
    assert {narrow.request(*ask).status_code for ask in asks} == {404}
    for path in ("/v1/batches", "/v1/files?purpose=batch_output"):
        assert wide.get(path).json()["data"]
        assert not narrow.get(path).json()["data"]


@pytest.mark.parametrize(
    ("key", "asked", "got"),
    [
        ("default", "high", "normal"),
        ("default", "low", "low"),
        ("tenant_keys", "high", "normal"),
        ("high", "high", "high"),
        ("high", None, "normal"),
        ("low", None, "low"),
        ("operator", "high", "high"),
    ],
)
def test_a_request_is_served_at_no_more_than_its_keys_priority(keys, paused, key, asked, got):
    answer = keys[key].post("/queues/a%2Fb/tasks", json={"input": "a", "priority": asked})
    assert (answer.headers[PRIORITY], paused()) == (got, [got])


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/queues/a%2Fb/batches?wait=60", {"json": {"inputs": ["a"], "priority": "high"}}),
        (
            "/queues/a%2Fb/tasks?wait=60&priority=high",
            {"content": b"a file", "headers": {"Content-Type": "image/png"}},
        ),
        ("/v1/embeddings", {"json": EMBED, "headers": {PRIORITY: "high"}}),
        ("/v1/embeddings", {"json": EMBED | {"service_tier": "priority"}}),
    ],
)
def test_the_limit_holds_however_the_priority_is_asked_for(shared, keys, paused, path, sent):
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(keys["default"].post, path, **sent)
        try:
            waiting = until(paused)
        finally:
            shared.admin("a/b").pause(False)
    assert (answer.result().headers[PRIORITY], waiting) == ("normal", ["normal"])


@pytest.mark.parametrize(("asked", "got"), [({PRIORITY: "high"}, "normal"), ({}, "low")])
def test_a_batch_is_held_to_its_keys_priority(keys, paused, asked, got):
    answer = create_batch(keys["default"], "a/b", **asked)
    assert (answer.headers[PRIORITY], paused()) == (got, [got])


def test_a_later_stage_and_a_notice_are_held_to_the_keys_priority(keys, paused):
    for route in ({"then": ["a/b"]}, {"notify": "a/b"}):
        keys["default"].post("/queues/q/tasks", json={"input": "a", "priority": "high", **route})
    until(lambda: len(paused()) == 2)
    assert paused() == ["normal", "normal"]


def test_a_stream_tells_its_priority_too(keys):
    body = {"model": "parrot", "prompt": "a", "stream": True, "service_tier": "priority"}
    assert keys["default"].post("/v1/completions", json=body).headers[PRIORITY] == "normal"


@pytest.fixture(scope="module")
def versioned(shared, gateway):
    shared.worker("vectors=own:vectors", "scribe=own:ears", model_version="v2+é,1")
    return "v2+%C3%A9%2C1"


def test_an_answer_names_the_model_version_that_made_it(web, versioned):
    form = {"files": {"file": b"sound"}, "data": {"model": "scribe"}}
    batch = ended(web, create_batch(web, "vectors").json())
    answers = [
        web.post("/v1/embeddings", json={"model": "vectors", "input": ["a", "b"]}),
        web.post("/v1/audio/transcriptions", **form),
        web.post("/queues/vectors/batches?wait=60", json={"inputs": ["a", "b"]}),
        web.post("/queues/vectors/tasks?wait=60", json={"input": "a", "id": "kept"}),
        web.get("/queues/vectors/tasks/kept"),
        web.get(f"/v1/files/{batch['output_file_id']}/content"),
    ]
    assert [answer.headers.get(VERSION) for answer in answers] == [versioned] * len(answers)


def test_an_answer_of_a_model_with_no_version_names_none(web):
    assert VERSION not in web.post("/v1/embeddings", json=EMBED).headers


def test_a_key_for_a_queue_that_does_not_exist_is_made_with_a_warning(rig):
    rig.queue().submit("a")
    done = rig.cli("key", "create", "acme", "--queue", "q", "--queue", "typo")
    assert json.loads(done.stdout).keys() == {"id", "key"}
    assert done.stderr == "warning: no queue named 'typo' exists yet; `jitney status` lists them\n"
