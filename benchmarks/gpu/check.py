"""Check jitney on this host's GPU, with no network, and write one report.

Each step is a process of its own with a time limit, so that a crash, a CUDA error that sticks or
a hang costs only that step. This process never touches the GPU.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jitney.base.host.orphans import Child

from ..machine import ROOT
from .report import Finding, Outcome, render

# Each step's seconds. With the kit's own start, they add up to less than 8 minutes.
STEPS = {"host": 45, "model tests": 135, "worker tests": 80, "embed": 90, "generate": 105}


def main() -> int:
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The running step must end too.
    device, environment = step_environment(options.device, os.environ)
    dtype = options.dtype or ("float32" if device == "cpu" else "float16")
    program = [sys.executable, "-m", f"{__package__}.steps", device, dtype]
    limits = {step: seconds * options.patience for step, seconds in STEPS.items()}
    log = options.report.with_name(options.report.name + ".log")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.unlink(missing_ok=True)  # An earlier report must not pass for this run's.
    outcomes: list[Outcome] = []
    for outcome in run_steps(program, limits, environment):
        print(f"{outcome.step}: {'passed' if outcome.passed else 'FAILED'}", file=sys.stderr)
        outcomes.append(outcome)
        log.write_text("".join(f"==== {one.step}\n{one.output}\n" for one in outcomes))
    report = render(outcomes)
    print(f"\n{report}")
    options.report.write_text(report)
    print(f"The report is {options.report}, and all that the steps printed is in {log}.")
    return int(not all(outcome.passed for outcome in outcomes))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda:0", help="cuda:N, or cpu for the same steps on tiny models")
    add("--dtype", choices=["float16", "bfloat16", "float32"], help="float16; on a CPU, float32")
    add("--report", type=Path, default=ROOT / ".tools/gpu-report.md", metavar="FILE")
    add("--patience", type=float, default=1, metavar="FACTOR", help="multiplies the time limits")
    options = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error(f"the device must be cpu or cuda:N, not {options.device!r}")
    return options


def step_environment(device: str, outer: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The device's name in the steps, and their environment: offline, with no jitney settings.

    The tests use cuda:0, so any other GPU is made the only one that the steps see.
    """
    environment = {key: value for key, value in outer.items() if key[:7].upper() != "JITNEY_"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if device == "cpu":
        return device, environment | {"CUDA_VISIBLE_DEVICES": ""}
    if number := int(device.partition(":")[2] or 0):
        listed = outer.get("CUDA_VISIBLE_DEVICES")
        chosen = str(number) if listed is None else "".join(listed.split(",")[number : number + 1])
        environment["CUDA_VISIBLE_DEVICES"] = chosen
    return "cuda:0", environment


def run_steps(
    program: Sequence[str], limits: Mapping[str, float], environment: Mapping[str, str]
) -> Iterator[Outcome]:
    """Run `program STEP FOLDER` for each step, which also gets the time that earlier ones left.

    The program's output goes to FOLDER/output, and it writes findings to FOLDER/findings.
    """
    deadline = time.monotonic()
    for step, seconds in limits.items():
        deadline = max(deadline, time.monotonic()) + seconds
        with tempfile.TemporaryDirectory(prefix="jitney-") as scratch:
            output, findings = Path(scratch, "output"), Path(scratch, "findings")
            findings.touch()
            began = time.monotonic()
            trouble = _run([*program, step, scratch], output, deadline - began, environment)
            lines = findings.read_text().split("\n")[:-1]
            yield Outcome(
                step,
                [Finding(*json.loads(line)) for line in lines],
                time.monotonic() - began,
                trouble,
                output.read_text(errors="replace"),
            )


def _run(command: list[str], output: Path, limit_s: float, environment: Mapping[str, str]) -> str:
    """Why the command did not end well, or "". Nothing that it started outlives it."""
    child = Child(
        command, output, signal.SIGKILL, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL
    )
    try:
        status = child.wait(limit_s)
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGABRT)  # Python then prints where each thread stands.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)
        return f'was stopped at its limit of {limit_s:.0f} s, which ARGS="--patience 2" doubles'
    finally:
        # Its workers are in its group. Their instances, and its Redis, end with their parents.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)  # A process that is stuck in the driver may never end.
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else ""


if __name__ == "__main__":
    sys.exit(main())
