"""The steps of `jitney queue purge` and `jitney queue delete`, and the counts that they report."""

import os
import time
from typing import NamedTuple

from ...client.drivers import block
from ...client.jobs.control import Jobs
from ..inspected import Inspected

_KINDS_FOR_QUEUES = ("stage", "notice", "result", "cancel")
_MAX_DELIVERY_S, _POLL_S = 15.0, 0.02
"""Another worker may be delivering an outbox. If it has died, its lease ends in this time."""


class Counts(NamedTuple):
    """What a purge ends. As a string, it names the tasks and whatever else there is."""

    tasks: int = 0
    chains: int = 0
    notices: int = 0

    def __str__(self) -> str:
        return _joined([_counted(self.tasks, "task"), *self._others()])

    def besides(self) -> str:
        """The end of a question that has named the tasks already."""
        return f", and also cancel {_joined(others)}" if (others := self._others()) else ""

    def _others(self) -> list[str]:
        chains = [_counted(self.chains, "chain") + " at a later stage"] if self.chains else []
        return chains + ([_counted(self.notices, "held notice")] if self.notices else [])


class Purge:
    """Ends what one tenant has in a queue, or with None what all have."""

    def __init__(self, known: Inspected, tenant: str | None) -> None:
        self._known, self._tenant = known, tenant
        self._encoded = None if tenant is None else os.fsencode(tenant)

    def foresee(self) -> Counts:
        """The chains and the notices that it would end now. The tasks are not counted."""
        tasks, tenant = self._known.tasks, self._encoded
        return Counts(0, tasks.count_chains(tenant), tasks.count_held("notice", tenant))

    def run(self) -> Counts:
        known, tenant, session = self._known, self._tenant, self._known.session()
        # First, so that the notices of what is cancelled below are kept.
        notices = known.tasks.drop_held("notice", self._encoded)
        # Celery's lists go before the tasks, since workers move their messages in as room is made.
        messages = known.celery_messages()
        tasks = messages.cancel(lambda m: tenant in (None, m.options.tenant)) if messages else 0
        tasks += block(Jobs(session).cancel_all(tenant)) + known.tasks.cancel_unstarted(
            self._encoded
        )
        chains = known.tasks.cancel_chains(self._encoded)
        block(session.stages.deliver_if_unserved())
        return Counts(tasks, chains, notices)


class Deletion:
    """Deletes a queue so that no chain runs on without it, and no other queue brings it back.

    So it also ends the chains and the notices that other queues hold for this one.
    """

    def __init__(self, known: Inspected) -> None:
        self._known, self._purge, self._forwarder = known, Purge(known, None), known.forwarder()
        _, *neighbours = self._forwarder.survey(known.name)
        self._neighbours = {name: known.tasks_of(name) for name in neighbours}

    def foresee(self) -> Counts:
        _, chains, notices = self._purge.foresee()
        for tasks in self._neighbours.values():
            chains += tasks.count_held("stage", destination=self._known.name)
            notices += tasks.count_held("notice", destination=self._known.name)
        return Counts(0, chains, notices)

    def run(self) -> Counts:
        chains = notices = 0
        for tasks in self._neighbours.values():  # Before the purge makes room for them.
            notices += tasks.drop_held("notice", destination=self._known.name)
            chains += tasks.drop_held("stage", destination=self._known.name)
        purged = self._purge.run()
        while self._forwarder.deliver(self._known.name) == 0:
            pass
        notices += self._known.tasks.drop_held("notice")  # The purge's own, which found no room.
        self._deliver_the_rest()
        self._known.tasks.delete_queue()
        return Counts(purged.tasks, purged.chains + chains, purged.notices + notices)

    def _deliver_the_rest(self) -> None:
        """Cancels and results need no room, so they wait only for a lease or for a server."""
        give_up_at = time.monotonic() + _MAX_DELIVERY_S
        while (senders := self._senders()) and time.monotonic() < give_up_at:
            time.sleep(min(_POLL_S, *map(self._forwarder.deliver, senders)))

    def _senders(self) -> list[str]:
        """This queue if it has anything for another, and the others that have anything for it."""
        name, neighbours = self._known.name, self._neighbours.items()
        own = [name] if self._known.tasks.outboxes(_KINDS_FOR_QUEUES) else []
        return own + [
            other for other, tasks in neighbours if tasks.outboxes(("result", "cancel"), None, name)
        ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
