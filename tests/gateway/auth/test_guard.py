"""Whom the gateway lets in, with no key and with several for one tenant."""

import json
import socket
from urllib.parse import urlsplit

import pytest

TASKS = "/queues/unserved/tasks"


@pytest.fixture(scope="module")
def keyless(start_gateway):
    return start_gateway()


@pytest.fixture(scope="module")
def keyed(start_gateway):
    return start_gateway(tenant_keys="ui=A,ui=B")


@pytest.mark.parametrize(
    "header",
    [
        *("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"),
        *("X-Real-IP", "CF-Connecting-IP", "True-Client-IP", "X-Envoy-External-Address"),
    ],
)
def test_with_no_key_a_forwarded_request_is_refused(keyless, header):
    answer = keyless.client().post(TASKS, json={"input": 1}, headers={header: "127.0.0.1"})
    assert (answer.status_code, answer.json()["error"]["code"]) == (403, "forwarded_request")
    assert "JITNEY_API_KEY" in answer.json()["error"]["message"]


def test_with_no_key_a_request_as_a_bare_nginx_forwards_it_is_refused(keyless):
    url = urlsplit(keyless.url)
    with socket.create_connection((url.hostname, url.port), 60) as connection:
        request = f"GET /v1/models HTTP/1.0\r\nHost: {url.netloc}\r\nConnection: close\r\n\r\n"
        connection.sendall(request.encode())
        with connection.makefile("rb") as answer:
            body = answer.read().partition(b"\r\n\r\n")[2]
    assert json.loads(body)["error"]["code"] == "forwarded_request"


def test_with_no_key_a_direct_request_passes(keyless):
    assert keyless.client().get("/v1/models").status_code == 200


def test_a_proxy_may_still_probe_health(keyless):
    assert keyless.client().get("/healthz", headers={"Via": "1.1 lb"}).status_code == 200


def test_with_a_key_a_forwarded_request_passes(keyed):
    assert keyed.client("A").get("/v1/models", headers={"Via": "1.1 lb"}).status_code == 200


def test_both_keys_of_a_tenant_act_as_that_tenant(keyed, shared):
    shared.queue("unserved").submit("makes the queue")
    assert keyed.client("A").post(TASKS, json={"input": 1, "id": "doc"}).status_code == 202
    assert keyed.client("B").get(f"{TASKS}/doc").json()["status"] == "waiting"
