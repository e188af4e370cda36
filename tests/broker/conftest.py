import contextlib

import pytest

from support.hand_clients import HandForwarder, HandOperator, HandProducer
from support.layout import Inside
from support.rig import Rig
from support.shared_servers import SharedServers


@pytest.fixture
def inside(rig):
    return Inside(rig.redis)


@pytest.fixture
def producer(rig, request):
    """It sends tasks as `submit_many` does, or with the parameter "rows", as `map` does."""
    return HandProducer(rig.url, rows=getattr(request, "param", "tasks") == "rows")


@pytest.fixture
def forward(rig):
    with contextlib.closing(HandForwarder(rig)) as forwarder:
        yield forwarder


@pytest.fixture
def operator(rig, monkeypatch):
    monkeypatch.setattr("jitney.broker.producer._RECALL_WAIT_S", 0)  # No hand lets go by itself.
    with contextlib.closing(HandOperator(rig.url)) as operator:
        yield operator


@pytest.fixture(scope="session")
def shared_servers():
    with contextlib.closing(SharedServers()) as servers:
        yield servers


@pytest.fixture
def rig(tmp_path, shared_servers):
    with shared_servers.borrow() as shared:

        class SharingRig(Rig):
            def server(self, *config, **options):
                return super().server(*config, **options) if config else shared

        with contextlib.closing(SharingRig(tmp_path)) as rig:
            yield rig
