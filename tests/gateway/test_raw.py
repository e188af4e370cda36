"""A file as a task's input: as the whole body, or as base64 in JSON."""

import base64
import hashlib
import json
import os
import subprocess

import pytest

HANDLER = """
import hashlib, pydantic

class Page(pydantic.BaseModel):
    scan: bytes

def digests(files: list[bytes | Page]):
    return [hashlib.sha1(getattr(file, "scan", file)).hexdigest() for file in files]
"""
TASKS, PNG = "/queues/files/tasks", {"Content-Type": "image/png"}
FILE = os.urandom(300_000)
DIGEST = hashlib.sha1(FILE).hexdigest()


@pytest.fixture(scope="module")
def web(shared, start_gateway):
    (shared.folder / "own.py").write_text(HANDLER)
    shared.worker("files=own:digests", max_input_bytes=500_000)
    return start_gateway(max_body_bytes=600_000).client()


def fault(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(
    "kind",
    [
        "image/png",
        "Audio/L16; rate=8000",
        "video/mp4",
        "application/pdf",
        "application/octet-stream",
    ],
)
def test_a_file_as_the_body_is_the_input(web, kind):
    answer = web.post(f"{TASKS}?wait=60", content=FILE, headers={"Content-Type": kind})
    assert answer.json()["output"] == DIGEST


def test_the_file_of_a_form_is_the_input(web, tmp_path):
    (tmp_path / "cat.jpg").write_bytes(FILE)
    url = str(web.base_url.join(f"{TASKS}?wait=60"))
    command = ["curl", "-sS", "--noproxy", "*", "-F", "file=@cat.jpg", "-F", "id=cat", url]
    answer = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert (answer["id"], answer["output"]) == ("cat", DIGEST)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"files": {"image": b"x"}}, "`file` is missing"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "two files"),
        ({"files": {"file": b"x"}, "data": {"colour": "red"}}, "colour is not supported"),
        ({"files": {"file": b"x"}, "data": {"wait": "1"}}, "wait in the query"),
        ({"files": {"file": b"x"}, "headers": {"Origin": "http://other.test"}}, "web pages"),
    ],
)
def test_a_form_that_cannot_be_used_is_refused(web, parts, cause):
    assert cause in web.post(TASKS, **parts).json()["error"]["message"]


def test_a_files_options_are_in_the_query(web):
    query = {"id": "a/b c", "delay": "600.5", "size": "2", "stream": "true", "priority": "low"}
    answer = web.post(TASKS, params=query, content=iter([b"{", b"}"]), headers=PNG)
    assert (answer.status_code, answer.json()["id"]) == (202, "a/b c")
    assert web.get(answer.headers["location"]).json()["status"] == "delayed"
    assert web.post(TASKS, params=query, content=b"{}", headers=PNG).status_code == 202
    assert fault(web.post(TASKS, params=query, content=b"[]", headers=PNG)) == (409, "id_conflict")


@pytest.mark.parametrize(
    ("query", "code", "named"),
    [
        ("size=big", "invalid_request", "size"),
        ("prio=high", "unsupported_parameter", "prio"),
        ("ttl=1&ttl=2", "invalid_request", "ttl"),
        ("input=x", "invalid_request", "input"),
        ("ttl=-1", "invalid_task", "ttl"),
        ("wait=soon", "invalid_request", "wait"),
    ],
)
def test_a_bad_option_in_the_query_is_named(web, query, code, named):
    answer = web.post(f"{TASKS}?{query}", content=b"x", headers=PNG)
    assert (fault(answer), named in answer.json()["error"]["message"]) == ((400, code), True)


def test_a_file_that_is_too_large_packed_or_on_another_route_is_refused(web):
    assert fault(web.post(TASKS, content=bytes(600_001), headers=PNG)) == (413, "body_too_large")
    assert "max_input_bytes" in web.post(TASKS, content=bytes(500_001), headers=PNG).text
    packed = web.post(TASKS, content=b"x", headers=PNG | {"Content-Encoding": "gzip"})
    assert fault(packed) == (415, "unsupported_encoding")
    for path in ("/queues/files/batches", "/v1/embeddings"):
        assert fault(web.post(path, content=b"x", headers=PNG)) == (415, "not_json")
    assert "image/*" in web.post(TASKS, data={"file": "x"}).json()["error"]["message"]


def test_base64_in_json_reaches_the_handler_as_bytes_over_http_and_on_the_wire(shared, web):
    text = base64.b64encode(FILE).decode()
    for value in (text, {"scan": text}):
        assert web.post(f"{TASKS}?wait=60", json={"input": value}).json()["output"] == DIGEST
        shared.xadd("files", input=json.dumps(value), reply_to="me")
    assert [json.loads(one["output"]) for one in shared.results(2, "me", "files")] == [DIGEST] * 2


def test_with_no_key_only_the_gateways_own_pages_may_call(shared, web, start_gateway):
    own = str(web.base_url).rstrip("/")
    for origin in ("https://shop.test", "null", "http://127.0.0.1:1", f"{own}.shop.test"):
        headers = {"Origin": origin}
        assert fault(web.post(TASKS, content=b"x", headers=PNG | headers)) == (403, "wrong_origin")
        assert fault(web.post(TASKS, json={"input": ""}, headers=headers)) == (403, "wrong_origin")
    assert web.post(TASKS, content=b"x", headers=PNG | {"Origin": own}).is_success

    keyed = start_gateway(tenant_keys="acme=key").client("key")
    headers = PNG | {"Origin": "https://shop.test"}
    assert keyed.post(f"{TASKS}?id=mine&wait=60", content=FILE, headers=headers).is_success
    assert shared.queue("files").task("@acme/mine").result() == DIGEST
    other = keyed.post(f"{TASKS}?tenant=globex", content=b"x", headers=PNG)
    assert fault(other) == (403, "wrong_tenant")
