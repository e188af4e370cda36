"""The Redis side of a producer, a forwarder and an operator, driven by hand, one call at a time.

Tests say what each does, and these classes know which calls that takes.
"""

from typing import NamedTuple

import pytest

from jitney.base.values import codec
from jitney.broker import entries, estimates, producer
from jitney.broker.admin.unended import UnendedTasks
from jitney.broker.entries import NewEntry, NewTask
from jitney.broker.keys import Keys
from jitney.broker.outboxes import messages
from jitney.broker.outboxes.forwarder import Forwarder
from jitney.broker.payloads import Payloads
from jitney.broker.redis.calls import Call
from jitney.broker.redis.connection import Connection
from jitney.client.core.encoding import check_options
from jitney.config import load_client

from .layout import MAX_TASKS_PER_CALL

in_both_ways = pytest.mark.parametrize("producer", ["tasks", "rows"], indirect=True)
"""Runs a test twice: its `producer` sends as `submit_many` does, and then as `map` does."""

_NAMES = entries.new_names()
_RETRY_S = 20


class Admission(NamedTuple):
    """One call that admits tasks. A test may send it again, as a client does after a lost reply."""

    ids: list[bytes]
    call: Call


class HandProducer:
    """With `rows`, tasks are sent as `map` sends them, and otherwise as `submit_many` does."""

    def __init__(self, url, queue="q", rows=False):
        self.keys = Keys(queue)
        self._connection = Connection(url, queue)
        self._reply = producer.private_reply_name()
        self._rows = rows

    def call(self, call):
        return self._connection.call(call)

    def pipeline(self, calls):
        return self._connection.pipeline(calls)

    def prepare(self, values, rows=None, **options):
        """With `rows`, the entries are as `map` makes them."""
        return self._admission(list(self._entries(values, rows, options)))

    def _entries(self, values, rows, options):
        checked = check_options(options)
        replies = entries.reply_names(self._reply, checked)
        for inputs in entries.split([codec.encode(value) for value in values]):
            digests = b"" if (self._rows if rows is None else rows) else entries.digests_of(inputs)
            yield NewEntry(next(_NAMES), checked, Payloads.of(inputs), replies, digests)

    def prepare_with_ids(self, ids, values, **options):
        """Like a client's tasks with chosen ids, they go to no private stream at first."""
        checked = check_options(options)
        tasks = [
            NewTask(checked, codec.encode(value), task_id, entries.reply_names("", checked))
            for task_id, value in zip(ids, values, strict=True)
        ]
        return self._admission([entry for entry, _ in entries.group(tasks, _NAMES)])

    def _admission(self, sent):
        ids = [task_id for entry in sent for task_id in entry.task_ids()]
        return Admission(ids, producer.admit(self.keys, sent, self._reply, _RETRY_S))

    def refusals(self, admission):
        """Send it, and return the errors of the tasks that were refused, by index."""
        return self.call(admission.call)

    def admit(self, admissions):
        """Send them in one round trip, and return the ids. None may be refused."""
        assert not any(self.pipeline([one.call for one in admissions]))
        return [task_id for one in admissions for task_id in one.ids]

    def send(self, values, **options):
        """Admit any number of tasks, and return their ids."""
        values, step = list(values), MAX_TASKS_PER_CALL
        pages = [values[first : first + step] for first in range(0, len(values), step)]
        return self.admit([self.prepare(page, **options) for page in pages])

    def send_apart(self, values, options_of=lambda value: {}):
        """Admit each task in an entry of its own, as lone submits do, and return their ids."""
        sent = (entry for one in values for entry in self._entries([one], None, options_of(one)))
        return self.admit([self._admission(some) for some in entries.calls_of(sent)])

    def look_up_once(self, ids):
        """The answer may stop short."""
        return self.call(producer.look_up(self.keys, ids))

    def outcomes(self, ids):
        """Each task's output if it has one, else its status, and None if it is unknown."""

        def outcome(answer):
            if not isinstance(answer, tuple):
                return answer
            fields, output = answer
            return codec.decode(output) if fields["status"] == "ok" else fields["status"]

        return [outcome(answer) for answer in producer.for_each(ids, self.look_up_once)]

    def answered(self):
        """The ids of all results in its reply stream, sorted."""
        arrivals = self.call(producer.read_results(self.keys, self._reply, b"0-0", 1000))
        return sorted(task_id for one in arrivals.results for task_id in one.ids)

    def first_chunks(self, task_id):
        return self.call(producer.read_chunks(self.keys, task_id, 0, 0))

    def ahead_of(self, task_id):
        return self.call(estimates.ask(self.keys, task_id))["ahead"]

    def cancel_once(self, ids):
        """For each id: cancelled, ended or missing. The answer may stop short."""
        return [answer.state for answer in self.call(producer.cancel(self.keys, ids))]

    def cancel(self, ids):
        """Unlike a client, it does not wait for a worker to let go of the tasks."""
        return list(producer.for_each(ids, self.cancel_once))

    def free(self, ids):
        """Free results, as `map` does with those that it has yielded."""
        self.call(producer.forget(self.keys, list(entries.neighbours(ids))))


class HandForwarder(Forwarder):
    """Takes results from queue to queue when it is told to."""

    def __init__(self, rig):
        super().__init__(load_client(rig.url))
        self._rig = rig

    def __call__(self, *queues):
        """Deliver what the queues have, even if it was held up, until nothing moves."""
        for queue in queues:
            self._rig.inside(queue).make_deliveries_due()
            while not self.deliver(queue):  # It gives other queues a turn after a while.
                pass
        assert not self.trouble

    def collect_and_die(self, queue):
        """Another forwarder takes a page under a lease of 1,000 s, and never acknowledges it.

        It has asked the chains' origins whether they go on. Returns a function that sends the
        page, and tells how many results the destination took. That is None if nothing is due.
        """
        connection = self._connections[queue]
        outbox, page, _ = connection.call(messages.take(Keys(queue), 1000))
        if not outbox:
            return None
        call = self._call_for(queue, outbox, page)

        def send():
            no_room = connection.call(call)
            serials = [one.serial + at for one in page for at in range(one.length)]
            return sum(not no_room or serial < no_room.serial for serial in serials)

        return send


class HandOperator(UnendedTasks):
    """Lists and purges tasks, and lets a test act between the calls that this takes."""

    def __init__(self, url, queue="q"):
        super().__init__(load_client(url), queue)
        self.before_each_call = lambda: None

    def purge(self, tenant=None):
        """The steps of `jitney queue purge`, but for jobs and Celery's lists."""
        notices = self.drop_held("notice", tenant)
        return notices + self.cancel_unstarted(tenant) + self.cancel_chains(tenant)

    def _call(self, call):
        self.before_each_call()
        return super()._call(call)
