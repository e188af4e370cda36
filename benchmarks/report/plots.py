"""The pictures in the docs. A picture is drawn only from a run that has all of its panels."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture

from ..figures import Figure, spread

PICTURES = {
    "peers.png": ("no-op", "idle round trip"),
    "peers-models.png": ("a simulated accelerator", "embeddings behind a queue or server"),
    "peers-load.png": ("p50", "p99"),
    "ways.png": ("inputs of 32 bytes", "inputs of 100 KB"),
    "latency.png": ("median latency", "device busy"),
}
"""For each file, the figures that its panels show for every contender."""


def draw(figures: Sequence[Figure], folder: Path) -> list[str]:
    """Returns the names of the pictures that the run has too few figures for."""
    undrawn = []
    for name, measures in PICTURES.items():
        panels = [[one for one in figures if one.who and one.what == what] for what in measures]
        if all(panels):
            _picture(panels).savefig(folder / name, dpi=100)
        else:
            undrawn.append(name)
    return undrawn


def _picture(panels: list[list[Figure]]) -> Picture:
    are_curves = panels[0][0].at is not None
    height = 4 if are_curves else 0.8 + 0.3 * max(map(len, panels))
    picture = Picture(figsize=(11, height), layout="constrained")
    for axes, panel in zip(picture.subplots(1, len(panels)), panels, strict=True):
        axes.set_title(f"{panel[0].what}, {panel[0].unit}", loc="right")
        axes.spines[["top", "right"]].set_visible(False)
        (_curves if are_curves else _bars)(axes, panel)
    if are_curves:
        picture.legend(handles=list(axes.lines), loc="outside lower center", ncols=4, frameon=False)
    return picture


def _bars(axes: Axes, panel: list[Figure]) -> None:
    """Medians, the best on top, with a whisker for the range of the rounds. Peers are grey."""
    names = {figure.who for figure in panel}
    for figure in sorted(panel, key=lambda one: one.median, reverse=panel[0].unit == "ms"):
        middle, is_peer = figure.median, "jitney" in names and "jitney" not in figure.who
        whisker = [[middle - min(figure.values)], [max(figure.values) - middle]]
        colour = "silver" if is_peer else "C0"
        bar = axes.barh(figure.who.replace("`", ""), middle, xerr=whisker, color=colour)
        axes.bar_label(bar, [spread([middle], figure.digits)], padding=3)
    axes.set(xticks=[], xmargin=0.15, ymargin=0.02)
    axes.spines["bottom"].set_visible(False)


def _curves(axes: Axes, panel: list[Figure]) -> None:
    for who in dict.fromkeys(figure.who for figure in panel):
        points = [(one.at, one.median) for one in panel if one.who == who]
        axes.plot(*zip(*points, strict=True), marker="o", label=who)
    axes.set(xlabel="tasks a second", xscale="log")
    medians = [figure.median for figure in panel]
    if panel[0].unit == "ms" and max(medians) > 10 * min(medians):
        axes.set_yscale("log", subs=(2, 3, 5))
        axes.yaxis.set_minor_formatter("{x:,.0f}")
    else:
        axes.set_ylim(bottom=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
