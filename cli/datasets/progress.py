"""The progress bars of the commands that go through rows."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ...files.inputs import Extent, InputFile
from ...files.outputs import Output

_SHOW_EVERY_S = 0.1


def stderr_console() -> Console:
    """The console for a bar, and for the lines above it, which it prints exactly as given."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def can_show_bar(console: Console, output: str | None) -> bool:
    """A bar needs a terminal, and records that scroll by on that terminal would break it up."""
    return console.is_terminal and bool(output or not sys.stdout.isatty())


class RowsBar(Progress):
    """Shows the rows done, their rate and the time left, which is judged by `done` of `total`."""

    def __init__(
        self, console: Console, shown: bool, total: int | None, done: int = 0, rows: int = 0
    ) -> None:
        super().__init__(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[rows]:,} rows, {task.fields[rate]:,.1f}/s"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not shown,
        )
        self._rows_before = rows
        self._began = self._shown_at = time.monotonic()
        self._bar = self.add_task("", True, total, done, rows=rows, rate=0)

    def rate_at(self, rows: int) -> float:
        return (rows - self._rows_before) / (time.monotonic() - self._began)

    def move_to(self, done: int, rows: int, now: float) -> None:
        if now - self._shown_at > _SHOW_EVERY_S:
            self._shown_at = now
            self.update(self._bar, completed=done, rows=rows, rate=self.rate_at(rows))


class ProgressBar(RowsBar):
    """Follows an output. The time left is judged by lines, since they can be counted beforehand."""

    def __init__(self, console: Console, source: InputFile, output: Output, shown: bool) -> None:
        extent = source.extent() if shown else Extent(None)
        super().__init__(console, shown, extent.total, extent.done(output.last_row), output.rows)
        self._extent, self._output = extent, output

    @property
    def rate(self) -> float:
        return self.rate_at(self._output.rows)

    def show(self, now: float) -> None:
        self.move_to(self._extent.done(self._output.last_row), self._output.rows, now)
