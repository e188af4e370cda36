"""The metrics server's limits, and the exporter's."""

import contextlib
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from jitney.config import ClientSettings
from jitney.monitoring import exporter
from jitney.monitoring.server import serving
from support.scraping import get
from support.servers import free_port
from support.waiting import until


class Slow:
    """A subject whose scrapes wait to be let go."""

    def __init__(self):
        self.port, self.scrapes, self.go = free_port(), [], threading.Event()
        self.why_not_alive = self.why_not_ready = str

    def collect(self):
        self.scrapes.append(None)
        self.go.wait(60)
        return []


@pytest.fixture
def slow():
    with serving(subject := Slow(), "127.0.0.1", subject.port):
        yield subject


def test_scrapes_that_pile_up_are_refused_and_leave_room_for_probes(slow):
    with ThreadPoolExecutor(16) as pool:
        waiting = [pool.submit(get, slow.port, "/metrics") for _ in range(16)]
        until(lambda: len(slow.scrapes) == 16)
        assert [get(slow.port, path)[0] for path in ("/metrics", "/healthz")] == [503, 200]
        slow.go.set()
    assert {one.result()[0] for one in waiting} == {get(slow.port, "/metrics")[0]} == {200}


def test_connections_past_the_limit_are_closed(slow):
    with contextlib.ExitStack() as idle:
        for _ in range(256):
            idle.enter_context(socket.create_connection(("127.0.0.1", slow.port)))
        assert get(slow.port, "/healthz")[0] is None
    until(lambda: get(slow.port, "/healthz")[0] == 200)


def test_a_connection_that_gets_no_thread_gives_back_its_place(slow):
    with patch.object(threading.Thread, "start", side_effect=RuntimeError("no new thread")):
        assert {get(slow.port, "/healthz")[0] for _ in range(256)} == {None}
    assert get(slow.port, "/healthz")[0] == 200


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET /healthz HTTP/1.1\r\nA: ".ljust(2**15, b"a"), 431),
        (b"X" * 9000 + b" / HTTP/1.1\n\n", 501),
    ],
    ids=["long", "unknown"],
)
def test_a_bad_request_gets_a_short_refusal(slow, head, status):
    with socket.create_connection(("127.0.0.1", slow.port), 30) as connection:
        connection.sendall(head)
        answer = connection.makefile("rb").read()
    assert (int(answer.split()[1]), len(answer) < 1000) == (status, True)


def test_the_exporter_finds_only_so_many_queues(rig, monkeypatch):
    monkeypatch.setattr(exporter, "_MAX_QUEUES", 3)
    for queue in "abcd":
        rig.xadd(queue, input=1)
    readable, *_ = exporter.Exporter(ClientSettings(redis_url=rig.url), ["named"]).collect()
    assert [sample.labels["queue"] for sample in readable.samples] == ["named", "a", "b"]


def test_a_deleted_queue_gives_its_place_in_the_exporter_to_another(rig, monkeypatch):
    monkeypatch.setattr(exporter, "_MAX_QUEUES", 3)
    monkeypatch.setattr(exporter, "_SCAN_SHARE", math.inf)
    for queue in "abc":
        rig.xadd(queue, input=1)
    subject = exporter.Exporter(ClientSettings(redis_url=rig.url), ["named"])
    list(subject.collect())
    rig.inside("a").lose_queue()
    readable, *_ = subject.collect()
    assert [sample.labels["queue"] for sample in readable.samples] == ["named", "b", "c"]
