"""What version 0.1.0 may have left in a queue of 0.2.0, with which it was allowed to share it."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jitney
from jitney import Queue

from .datasets import interrupt_job
from .processes import SCRIPTED, await_event, await_waiting, stopped_worker


def _with_0_1_0():
    """Processes that start within this block run version 0.1.0, whose source lies beside ours."""
    source = Path(jitney.__file__).parents[2] / "0.1.0"
    return mock.patch.dict(os.environ, PYTHONPATH=f"{source}:{os.environ['PYTHONPATH']}")


def reclaimed_rows(version):
    job_id = interrupt_job("mixed")
    with _with_0_1_0(), stopped_worker(f"mixed={SCRIPTED}", "--lease-s", "3") as worker:
        await_event(worker, "worker", "worker_dead")
    return job_id


def cancelled_chain(version):
    with stopped_worker(f"cancelling={SCRIPTED}"), Queue("cancelling") as queue:
        queue.submit("a", id="away", then=["never_served"], notify="mourning")
        await_waiting("never_served", 1)
    cancel = "import jitney; assert jitney.Queue('cancelling').task('away').cancel()"
    with _with_0_1_0():
        subprocess.run([sys.executable, "-P", "-c", cancel], check=True, timeout=200)
