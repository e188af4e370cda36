"""Runs a command that asks a question on its terminal."""

import os
import pty
import subprocess

from .rig import JITNEY


def answering(rig, answer, *args):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    options = {"env": rig.environment, "capture_output": True, "text": True, "timeout": 200}
    done = subprocess.run([*JITNEY, *args], stdin=theirs, **options)
    os.close(ours)
    os.close(theirs)
    return done
