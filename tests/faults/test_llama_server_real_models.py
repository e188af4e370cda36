"""llama.cpp's own server behind `proxy`, with a real model, restarted in the middle of a job."""

import signal
import subprocess
from contextlib import ExitStack, suppress

import pytest

from support.programs import needs
from support.rig import ROOT
from support.servers import free_port
from support.waiting import until


@pytest.fixture
def write_gguf():
    """It imports torch, which collecting must not."""
    with pytest.MonkeyPatch.context() as patch:
        # Only for this import, since the checkout's folders have names like config and worker.
        patch.syspath_prepend(ROOT)
        from benchmarks.peers.gguf_file import write_gguf
    return write_gguf


@needs("llama-server")
def test_no_row_fails_when_the_server_is_stopped_and_then_killed(rig, write_gguf):
    port, file = free_port(), rig.folder / "model.gguf"
    write_gguf("HuggingFaceTB/SmolLM2-135M-Instruct", file, eight_bit=True)
    flags = "--model", file, "--host", "127.0.0.1", "--port", port, "--threads", 1, "-c", 1024

    with ExitStack() as stack:

        def start():
            log = stack.enter_context((rig.folder / "llama.log").open("ab"))
            command = ["llama-server", *map(str, flags)]
            server = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(server.kill)
            return server

        server = start()
        rig.worker("q=proxy", option=f"url=http://127.0.0.1:{port}/v1", wait=False)
        rows = [{"prompt": f"{number}, {number + 1},", "max_tokens": 2} for number in range(120)]
        job = rig.queue().submit_job(rows, tenant="acme")
        for number in (signal.SIGTERM, signal.SIGKILL):
            done = job.status()["ok"]
            until(lambda done=done: job.status()["ok"] > done, 200)
            server.send_signal(number)
            with suppress(subprocess.TimeoutExpired):  # It may wait for its queued requests.
                server.wait(2)
            server.kill()
            server.wait()
            assert job.status()["state"] == "running"
            server = start()
        assert (job.wait(300)["ok"], rig.figures().dead) == (120, 0)
        assert all(output["output_tokens"] for output in job.results())
