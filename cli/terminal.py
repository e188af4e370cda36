"""How commands speak to the person who runs them, and how that person interrupts them."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ..base.errors import JitneyError

_INTERRUPTED = 130

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def warn(text: str) -> None:
    typer.echo(f"warning: {text}", err=True)


def confirm(yes: bool, action: str) -> None:
    """Return only if the user agrees to an action that cannot be undone, or has passed --yes."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise JitneyError(f"this would {action}; with no terminal to ask on, add --yes")
    if not typer.confirm(f"{action[0].upper()}{action[1:]}?"):
        raise JitneyError("nothing was changed")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


@contextmanager
def interruptible(consequence: str | None) -> Iterator[None]:
    """At Ctrl-C or SIGTERM, say what follows from it, and exit with the status 130."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        typer.echo(f"Interrupted; {consequence}." if consequence else "Interrupted.", err=True)
        raise typer.Exit(_INTERRUPTED) from None
