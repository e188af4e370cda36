"""Runs a command that asks a question on its terminal."""

import os
import pty
import subprocess
import tempfile

from .rig import launcher


def answering(rig, answer, *args):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = launcher.start(
            args, rig.folder, rig.environment, theirs, out.fileno(), err.fileno()
        )
        try:
            process.wait(200)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
        for file in (out, err):
            file.seek(0)
        return subprocess.CompletedProcess(args, process.returncode, out.read(), err.read())
