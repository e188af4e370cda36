"""The proxy behind the figures for a distant Redis must add latency, and nothing else."""

import os
import time

import pytest
import redis

from support.rig import ROOT

_ROUND_TRIP_S = 0.2


@pytest.fixture
def distant(rig, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # The proxy's process imports its module by this path too.
    from benchmarks.throughput.delaying_proxy import delayed

    with delayed(rig.url, 1000 * _ROUND_TRIP_S) as url, redis.Redis.from_url(url) as client:
        client.ping()
        yield client


def test_no_reply_comes_before_a_whole_round_trip(distant):
    began = time.monotonic()
    assert distant.ping()
    assert time.monotonic() - began >= _ROUND_TRIP_S


def test_pieces_arrive_in_order_and_do_not_wait_for_each_other(distant):
    # Were each of these 512 pieces delayed after the last, the echo would take 100 s.
    payload, began = os.urandom(512 * 2**16), time.monotonic()
    assert distant.echo(payload) == payload
    assert time.monotonic() - began < 20
