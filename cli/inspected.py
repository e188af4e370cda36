"""A queue that is known to exist, as `jitney task`, `queue` and `job list` open it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from ..base.errors import JitneyError
from ..broker.admin.queue_admin import QueueAdmin
from ..broker.admin.unended import UnendedTasks
from ..broker.outboxes.forwarder import Forwarder
from ..client.core.session import Session
from ..config import ClientSettings, load_client
from .imports import needs_extra

if TYPE_CHECKING:
    from ..bridge.lists.unadmitted import UnadmittedMessages

Tenant = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Only this tenant's tasks; '' for those that have none."),
]


class Inspected:
    """One queue as an operator's command sees it. `figures` are from the command's start."""

    def __init__(self, settings: ClientSettings, name: str, closers: ExitStack) -> None:
        self._settings, self.name, self._closers = settings, name, closers
        self.admin = closers.enter_context(closing(QueueAdmin(settings, name)))
        self.tasks = self.tasks_of(name)
        self.figures = self.admin.figures()
        if not self.figures.exists:
            raise JitneyError(f"no queue named {name!r} exists; `jitney status` lists them")

    def tasks_of(self, queue: str) -> UnendedTasks:
        return self._closers.enter_context(closing(UnendedTasks(self._settings, queue)))

    def forwarder(self) -> Forwarder:
        return self._closers.enter_context(closing(Forwarder(self._settings)))

    def session(self) -> Session:
        return self._closers.enter_context(closing(Session(self.name, self._settings)))

    def celery_messages(self) -> "UnadmittedMessages | None":
        """None if Celery's lists hold nothing, so that only then is Celery needed."""
        limits = self.figures.limits
        if not self.admin.count_celery_messages(limits):
            return None
        with needs_extra("celery", "reading Celery's messages"):
            from ..bridge.lists.unadmitted import UnadmittedMessages

        messages = UnadmittedMessages(self._settings, self.name, limits.max_input_bytes)
        return self._closers.enter_context(closing(messages))


@contextmanager
def inspected(name: str, redis_url: str | None) -> Iterator[Inspected]:
    with ExitStack() as closers:
        yield Inspected(load_client(redis_url), name, closers)
