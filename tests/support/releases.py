"""Running the code of released versions, and copying what it has stored."""

import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from .rig import ROOT

COMMITS = {
    "0.1.0": "ceb219f414f6064cb04785d3d8cbb4d96f14621c",
    "0.2.0": "bb7ddca74c3964448e622d532eaa0a5955468242",
}
HARD_TO_HOLD = (
    b"{middle}:results:{to}stage",
    b"{inward}:results:{to}result",
    b"{stuck}:results:{to}cancel",
    b"{a_source}:results:{to}notice",
    b"{z_source}:results:{to}notice",
    b"{uncollected}:results:{open}jobs",
    b"{long_job}:jobs:unfed",
    b"{moving}:celery:moving",
    b"{suspect}:marks",
)
"""Parts of the keys of layout 1 that show the states which support/released must work to leave."""
_OF_LAYOUT_2 = re.compile(
    rb"(tasks|results|state|signals|inputs|delayed|timers|tenants|tenant_settings|buckets|jobs"
    rb"|jobs:bytes|dead_letters?:.+|outboxes|neighbours|files|files:bytes"
    rb"|celery:(revoked|seen|due|moving|mover)|job:\w+(:entries|:open|:failed)?|(chunks|resume):.+\.\d+"
    rb"|(entry|columns|id|result|turns|by_age|outbox|outboxes|file):.+|results:[^{]+"
    rb"|lane:\d:(?!\{rows\}).+)",
    re.DOTALL,
)


def of_layout_1(keys):
    """Those of jitney's keys that no queue has in layout 2 before a worker has served it."""
    own = (key for key in keys if key.startswith(b"jitney:"))
    return [key for key in own if not _OF_LAYOUT_2.fullmatch(key.partition(b"}:")[2])]


class Releases:
    """The source of each release, side by side in a folder. A clone that lacks one skips."""

    def __init__(self, folder):
        self.folder = folder
        for version, commit in COMMITS.items():
            command = ["git", "archive", f"--prefix={version}/jitney/", commit]
            archive = subprocess.run(command, cwd=ROOT, capture_output=True)
            if archive.returncode:
                pytest.skip(f"this clone lacks commit {commit[:7]}")
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    def start(self, version, rig, *args, **options):
        """A Python with that release as its jitney, in the rig's folder and on its Redis."""
        outside = {k: v for k, v in rig.environment.items() if not k.upper().startswith("JITNEY_")}
        modules = f"{self.folder / version}:{outside['PYTHONPATH']}"
        environment = outside | {"JITNEY_REDIS_URL": rig.url, "PYTHONPATH": modules}
        command = [sys.executable, "-P", *args]
        return subprocess.Popen(command, cwd=rig.folder, env=environment, text=True, **options)

    def run(self, version, rig, *args, status=0):
        """Returns its standard output, or its standard error if it was to fail."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.start(version, rig, *args, **pipes) as process:
            output, errors = process.communicate()
        assert process.returncode == status, errors
        return errors if status else output


class Dump(NamedTuple):
    """One key as Redis serializes it, and the time in ms at which it expires, or 0."""

    key: bytes
    value: bytes
    expires: int
    is_empty_stream: bool

    @property
    def is_celerys(self):
        """Whether it lies on Celery's broker or backend."""
        return not self.key.startswith(b"jitney:") or b":celery:mov" in self.key

    def restore(self, client):
        client.restore(self.key, self.expires, self.value, absttl=True)


def dump_all(client):
    def dump(key):
        is_empty = client.type(key) == b"stream" and not client.xlen(key)
        return Dump(key, client.dump(key), max(0, client.pexpiretime(key)), is_empty)

    return [one for one in map(dump, client.keys()) if one.value]
