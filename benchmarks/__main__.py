"""Run benchmarks, and print each one's method and figures as Markdown.

The exit status is 1 if a target is missed or a benchmark fails. Neither stops the others.
"""

import argparse
import signal
import sys
from pathlib import Path

from . import machine, running
from .catalogue import BENCHMARKS, GROUPS, choose
from .harness import Run
from .peers.contenders import CONTENDERS
from .report import page, results


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    if options.publish:
        return _publish(options.publish)
    try:
        names = choose([one for one in options.names if one not in CONTENDERS], options.group)
    except LookupError as error:
        parser.error(str(error))
    if options.list:
        return _list(names)
    options.contenders = [one for one in options.names if one in CONTENDERS]
    # Workers run in the checkout, where a relative path would mean something else.
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).absolute())
    run = Run(*(getattr(options, field) for field in Run._fields))
    return _run(names, run, options.limit_s, options.output)


def _parser() -> argparse.ArgumentParser:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="benchmarks, and contenders in those with peers")
    add("--group", choices=GROUPS, help="where names are looked up first; with no name, all of it")
    add("--list", action="store_true", help="only name the benchmarks, with their usual times")
    add("--output", type=path, metavar="FILE", help="put the results in this JSON file too")
    add("--publish", type=path, metavar="FILE", help="only put that file's figures in the docs")
    add("--limit-s", type=float, default=600, help="the seconds after which a benchmark is ended")
    add = parser.add_argument_group("beside the peers").add_argument
    add("--rounds", type=int, help="in place of each benchmark's own number")
    add("--turn-s", type=float, help="about how long a turn lasts")
    add("--seed", type=int, help="picks the engines' texts and prompts")
    add("--peers-python", type=path, metavar="FILE", help="a Python that has the peers")
    add("--model", help="for peers-embeddings, a name or a folder")
    add("--texts", type=int, help="the texts in a turn")
    add("--batch", type=int, help="the batch size for embeddings")
    add("--tolerance", type=float, help="a vector's greatest relative distance from encode's")
    add = parser.add_argument_group("on a GPU").add_argument
    add("--device", help="cuda:0 for the group gpu, and cpu for peers-embeddings, unless given")
    add("--dtype", choices=["float16", "bfloat16", "float32"], help="float16 unless given")
    add("--random", action="store_true", help="random weights, as when no hub is reachable")
    add("--keep", type=path, metavar="FOLDER", help="leave the random models here")
    add("--tiny", action="store_true", help="small random models and few tasks, to try the code")
    parser.set_defaults(**Run._field_defaults)
    return parser


def _run(names: list[str], run: Run, limit_s: float, output: Path | None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The running one must end too.
    described, found = machine.describe(), {}
    print(described, end="\n\n", flush=True)
    for name in names:
        found[name] = result = running.measure(BENCHMARKS[name], run, limit_s, described)
        print(results.section(name, result), end="\n\n", flush=True)
        if output:
            results.save(output, name, result)
    troubles, seconds = results.troubles(found), sum(one.seconds for one in found.values())
    print(f"## In all, {seconds:.0f} s\n", *troubles or ["Every target is met."], sep="\n")
    return int(bool(troubles))


def _list(names: list[str]) -> int:
    for name in names:
        benchmark = BENCHMARKS[name]
        seconds = f"{benchmark.seconds} s" if benchmark.seconds else ""
        print(f"{name:17}{benchmark.group:11}{seconds:>5}  {benchmark.method().splitlines()[0]}")
    print(f"\nThe contenders are {', '.join(CONTENDERS)}.")
    return 0


def _publish(file: Path) -> int:
    from .report import plots

    found = [result for result in results.read(file).values() if not result.failure]
    figures = [figure for result in found for figure in result.figures]
    if len(machines := {result.machine for result in found}) != 1:
        sys.exit(f"{file} must have the results of one machine and its versions, not {machines}")
    target = machine.ROOT / "docs/performance.md"
    text, unfilled = page.fill(target.read_text(), figures, *machines)
    target.write_text(text)
    if left := unfilled + plots.draw(figures, target.parent):
        print("The run has no figures for these, which stay as they were:", *left, sep="\n- ")
    return 0


if __name__ == "__main__":
    sys.exit(main())
