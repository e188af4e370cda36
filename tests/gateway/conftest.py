"""One Redis for each module, and real gateways on free loopback ports."""

import json
import os
import subprocess
import sys

import httpx2
import pytest

from support.rig import SCRIPTED, Rig, flags_of, launcher
from support.waiting import until

HANDLERS = """
from pathlib import Path
from support.handlers import wait_for_gate
from jitney import Retry

def vectors(texts):
    return [[len(str(text)), 0.5] for text in texts]

def ears(files):
    if files == [b"odd"]:
        return [{"text": "a b", "chunks": ["a", "b"]}]
    timed = {"text": " in time", "chunks": [{"text": " in\\ntime", "timestamp": (0, 3661.5)}]}
    return [{"text": f"{len(one)} bytes"} if type(one) is bytes else timed for one in files]

def parrot(requests):
    for index, request in enumerate(requests):
        yield index, "a"
        if request == "again" and not Path("failed-once").exists():
            wait_for_gate("again")
            Path("failed-once").touch()
            raise Retry(delay=0)
        if isinstance(request, dict) and request.get("prompt") == "break":
            raise ValueError("broken")
        yield index, "b"
    return [{"text": "ab", "finish_reason": "stop"}] * len(requests)

def pour(requests):
    pieces = [f"{number:010}" * 1000 for number in range(800)]
    for piece in pieces:
        for index in range(len(requests)):
            yield index, piece
    return [{"text": "".join(pieces), "finish_reason": "stop"}] * len(requests)
"""


class Gateway:
    def __init__(self, rig, limits=None, **settings):
        patched = (
            f"from jitney.gateway import limits; vars(limits).update({limits}); "
            "from jitney.cli.main import main; main()"
        )
        args = ["gateway", "--port", "0", *flags_of(settings)]
        self._log = rig.folder / f"gateway-{id(self)}.log"
        with self._log.open("wb") as log:
            if limits:
                command = [sys.executable, "-P", "-c", patched, *args]
                self.process = subprocess.Popen(
                    command, cwd=rig.folder, env=rig.environment, stderr=log
                )
            else:
                self.process = launcher.start(
                    args, rig.folder, rig.environment, stderr=log.fileno()
                )
        self._clients = []
        self.url = until(self._listening)[0]["url"]

    def _listening(self):
        assert self.process.poll() is None, self.output
        return self.events("listening")

    def events(self, event):
        lines = map(json.loads, self.output.split("\n")[:-1])
        return [line for line in lines if line["event"] == event]

    @property
    def output(self):
        return self._log.read_text()

    def client(self, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        client = httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self._clients.append(client)
        return client

    def close(self):
        for client in self._clients:
            client.close()
        self.process.terminate()
        assert self.process.wait(60) == 0, self.output
        assert "Traceback" not in self.output, self.output


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The rig of `gateway` and `web`, which a file's tests share. `rig` has another Redis."""
    folder = tmp_path_factory.mktemp("shared")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in [name for name in os.environ if name.upper().startswith("JITNEY_")]:
            patch.delenv(name)
        rig = Rig(folder)
        yield rig
        rig.close()


@pytest.fixture(scope="module")
def start_gateway(shared):
    gateways = []

    def start(rig=shared, **settings):
        gateways.append(Gateway(rig, **settings))
        return gateways[-1]

    yield start
    try:
        for gateway in gateways:
            gateway.close()
    finally:
        for gateway in gateways:
            gateway.process.kill()


@pytest.fixture(scope="module")
def gateway(shared, start_gateway):
    (shared.folder / "own.py").write_text(HANDLERS)
    ours = ["spell=support.handlers:spell", "a/b=own:vectors", "parrot=own:parrot", "pour=own:pour"]
    shared.worker(SCRIPTED, "ears=own:ears", *ours)
    tenants = "acme=key-of-acme,globex=key-of-globex"
    return start_gateway(api_key="key-of-operator", tenant_keys=tenants, max_body_bytes=100_000)


@pytest.fixture(scope="module")
def web(gateway):
    """A client with the operator's key. For a tenant, use `gateway.client("key-of-acme")`."""
    return gateway.client("key-of-operator")
