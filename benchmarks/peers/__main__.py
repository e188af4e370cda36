"""python -m benchmarks.peers [NAME ...]: print Markdown tables, and fail if a target is missed."""

import argparse
import sys
import time
from pathlib import Path

from ..machine import describe
from . import tables
from .contenders import CONTENDERS
from .figures import Figures
from .turns import Plan
from .workloads import WORKLOADS


def _arguments() -> argparse.Namespace:
    names = [*WORKLOADS, *CONTENDERS]
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", help=f"workloads and contenders, else all of each: {', '.join(names)}")
    add("--plot", type=Path, help="a file to draw the figures in")
    add("--rounds", type=int, help="in place of each workload's own number")
    add("--turn-s", type=float, help="about how long a turn lasts")
    add("--peers-python", type=Path, help="has the peers")
    add = parser.add_argument_group("embeddings").add_argument
    add("--model", help="a name or a folder")
    add("--device", help="cpu or cuda:N")
    add("--texts", type=int, help="in each turn")
    add("--batch", type=int, help="the batch size")
    add("--tolerance", type=float, help="a vector's relative distance from encode's")
    parser.set_defaults(**Plan._field_defaults)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no workload or contender {min(unknown)!r}; there are {', '.join(names)}")
    return arguments


def main() -> int:
    options = vars(_arguments())
    names, plot = options.pop("names"), options.pop("plot")
    # Contenders run in the checkout, where a relative path would mean something else.
    options["peers_python"] = options["peers_python"].absolute()
    if Path(options["model"]).is_dir():
        options["model"] = str(Path(options["model"]).absolute())
    plan = Plan([name for name in CONTENDERS if name in names] or list(CONTENDERS), **options)
    if any(CONTENDERS[name].peer for name in plan.contenders) and not plan.peers_python.exists():
        raise SystemExit(f"no {plan.peers_python}; run make bench-peers, or give --peers-python")

    print(describe(), end="\n\n", flush=True)
    figures: Figures = {}
    for name in [name for name in WORKLOADS if name in names] or WORKLOADS:
        began = time.monotonic()
        figures |= WORKLOADS[name](plan)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    targets, all_met = tables.targets(figures)
    queues, engines = (tables.closed_loop(figures, columns) for columns in tables.TABLES)
    shown = filter(None, [queues, tables.open_loop(figures), engines, targets])
    print(*shown, sep="\n\n", flush=True)
    if plot:
        from .plot import draw

        draw(figures, plot)
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
