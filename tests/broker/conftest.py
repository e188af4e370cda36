import contextlib

import pytest

from support.hand_clients import HandForwarder, HandOperator, HandProducer


@pytest.fixture
def inside(rig):
    return rig.inside()


@pytest.fixture
def producer(rig, request):
    """It sends tasks as `submit_many` does, or with the parameter "rows", as `map` does."""
    return HandProducer(rig.url, rows=getattr(request, "param", "tasks") == "rows")


@pytest.fixture
def forward(rig):
    with contextlib.closing(HandForwarder(rig)) as forwarder:
        yield forwarder


@pytest.fixture
def operator_of(rig, monkeypatch):
    monkeypatch.setattr("jitney.broker.producer.RECALL_WAIT_S", 0)  # No hand lets go by itself.
    with contextlib.ExitStack() as closers:
        yield lambda queue: closers.enter_context(contextlib.closing(HandOperator(rig.url, queue)))


@pytest.fixture
def operator(operator_of):
    return operator_of("q")
