"""Connections are bounded in number, and their headers in time and size."""

import json
import resource
import socket
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from jitney.base.host.open_files import raise_open_files_limit
from support.waiting import until


@contextmanager
def connected(gateway):
    with socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), 60) as connection:
        yield connection


def waiting_request(text):
    body = json.dumps({"input": text})
    return (
        "POST /queues/q/tasks?wait=120 HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


@pytest.fixture(scope="module")
def worker(shared):
    return shared.worker()


@pytest.fixture(scope="module")
def impatient(start_gateway):
    return start_gateway(limits={"HEADERS_S": 0.3})


@contextmanager
def usual_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_1200_callers_are_answered_under_the_usual_limit_of_open_files(
    shared, worker, start_gateway
):
    with usual_open_files():
        gateway = start_gateway(limits={"TURNS": 2})  # With limits, it is not forked.
    raise_open_files_limit()
    shared.block(shared.queue())
    with ExitStack() as stack:
        callers = [stack.enter_context(connected(gateway)) for _ in range(1200)]
        for caller in callers:
            caller.sendall(waiting_request("x"))
        until(lambda: shared.figures().waiting == 1200)
        assert gateway.client().get("/healthz").status_code == 200
        shared.open()
        assert {caller.recv(12) for caller in callers} == {b"HTTP/1.1 200"}


def test_a_worker_raises_its_limit_of_open_files(rig):
    rig.forks = False
    with usual_open_files():
        worker = rig.worker()
    assert psutil.Process(worker.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] > 1024


def test_past_max_connections_a_request_gets_a_503_and_a_probe_its_answer(worker, start_gateway):
    gateway = start_gateway(max_connections=1)
    with connected(gateway) as first:
        answer = gateway.client().get("/v1/models")
        assert (answer.status_code, answer.json()["error"]["code"]) == (503, "busy")
        assert gateway.client().get("/healthz").status_code == 200
        first.sendall(waiting_request("x"))
        assert first.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.1\r\nHost: local"])
def test_headers_that_never_end_are_closed(impatient, sent):
    with connected(impatient) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_so_are_those_of_a_later_request(impatient):
    with connected(impatient) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        answer = connection.makefile("rb")
        assert answer.readline().startswith(b"HTTP/1.1 200")
        connection.sendall(b"GET /healthz HTTP/1.1\r\n")
        assert answer.read().endswith(b'{"status":"ok"}')


@contextmanager
def refused_before_its_body(gateway, framing):
    with connected(gateway) as connection:
        connection.sendall(b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\n%s\r\n\r\n" % framing)
        assert connection.recv(12) == b"HTTP/1.1 404"
        yield connection


def test_a_body_that_never_ends_after_its_answer_is_closed(impatient):
    with refused_before_its_body(impatient, b"Content-Length: 10") as connection:
        connection.sendall(b"x")
        assert connection.makefile("rb").read().endswith(b"}")


def test_trailers_are_bounded_as_headers_are(start_gateway):
    with refused_before_its_body(start_gateway(), b"Transfer-Encoding: chunked") as connection:
        connection.sendall(b"0\r\n")
        with pytest.raises(ConnectionError):
            connection.sendall(b"x: %s\r\n" % (b"a" * 1000) * 50_000)


def test_a_request_may_wait_for_longer_than_its_headers_may_take(worker, impatient):
    task = {"input": "x", "delay": 1}
    assert impatient.client().post("/queues/q/tasks?wait=60", json=task).json()["output"] == "X"


@pytest.mark.parametrize("header", [b"X-Long: " + b"a" * 70_000, b"X-Odd: a\x1b[2J\r\n\r\n"])
def test_headers_that_are_too_large_or_malformed_are_refused_and_logged(start_gateway, header):
    gateway = start_gateway()
    with connected(gateway) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\n" + header)
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert until(lambda: gateway.events("malformed_request"))
