"""A worker's Redis side, driven by hand, one transition at a time."""

from jitney.base.records import Demand, Ending, Failure, WorkerCounts
from jitney.base.values import codec
from jitney.base.version import VERSION
from jitney.broker import inbox
from jitney.broker.consumer import Consumer, TenantSizes, steps
from jitney.broker.redis.connection import Connection
from jitney.config import QueueSettings, Settings
from jitney.scheduler.charges import Ledger


class Hand:
    """Tests say what a worker does, and this class knows which calls that takes."""

    def __init__(self, url, name="w", lease_s=1000, instances=(), queue="q", **settings):
        self.queue = queue
        self.settings = QueueSettings(**settings)
        self.connection = Connection(url, queue)
        self.consumer = Consumer(queue, Settings(name=name, lease_s=lease_s), self.settings)
        self._counts = WorkerCounts(name, [], version=VERSION)
        self.instances = dict.fromkeys(instances, True)
        self.connection.call(self.consumer.heartbeat([], self.instances, True))

    def run(self, calls):
        calls = list(calls)
        return self.connection.pipeline(calls) if calls else []

    def report(self, steps):
        """Returns the endings that were published."""
        return [one for done in self.run(self.consumer.report(steps)) for one in done]

    def pull(self, room=32, pinned=None, idle=False, may_try=False):
        size = self.settings.max_batch_size
        return self.pull_for(Demand(room, room * idle, pinned or {}, idle, size), may_try).tasks

    def pull_for(self, demand, may_try=False, sizes=()):
        return self.connection.call(self.consumer.pull(demand, self._counts, may_try, sizes))

    def pull_under_rate_limits(self, room=1000, held=(), started=()):
        """Report the tasks that it holds unstarted, and those started since its last pull."""

        def size(tenant, tasks):
            return sum(task.size for task in tasks if task.tenant == tenant)

        tenants = {task.tenant for task in (*held, *started)}
        sizes = [TenantSizes(one, size(one, held), size(one, started)) for one in tenants]
        return self.pull_for(Demand(room, 0, {}, False, self.settings.max_batch_size), sizes=sizes)

    def pull_calls(self, room, count=1):
        """The calls of a round trip with a pull that may go on, for a test to send."""
        demand = Demand(room, 0, {}, False, room)
        first = self.consumer.pull(demand, self._counts, False)
        return [first] + [self.consumer.pull_more()] * (count - 1)

    def start(self, tasks):
        self.report(steps.start(tasks))

    def finish(self, tasks, output=None):
        """Echo the inputs. Returns how many results were fenced off."""
        return self.end([(task, output or task.input) for task in tasks])

    def end(self, outcomes):
        """End each task with its output or Failure. Returns how many results were fenced off."""
        endings = [Ending(task, outcome) for task, outcome in outcomes]
        return len(endings) - len(self.report(steps.finish(endings)))

    def serve(self, room=32):
        tasks = self.pull(room)
        self.finish(tasks)
        return inputs(tasks)

    def crash(self, task):
        """Charge it an attempt, as when its instance has died."""
        self._retry([task], Failure("error", "crashed", "it died"), None)

    def retry_later(self, tasks, delay_s):
        self._retry(tasks, Failure("error", "handler_error", "later", retry=True), delay_s)

    def _retry(self, tasks, failure, delay_s):
        def step(task):
            spent = task.attempts + 1
            is_last = spent >= self.settings.max_attempts
            return steps.retry(Ending(task, failure), delay_s, spent, is_last)

        self.report(map(step, tasks))

    def hand_back(self, tasks):
        ledger = Ledger()
        ledger.refund(tasks)
        self.report([*map(steps.charge, ledger.take()), *steps.hand_back(tasks)])

    def charge(self, tasks, seconds):
        """Tell Redis that each of these tasks has taken so long for each unit of its size."""
        ledger = Ledger()
        for task in tasks:
            ledger.ran(task, seconds * task.size)
        self.report(map(steps.charge, ledger.take()))

    def publish_chunks(self, chunks):
        self.report(map(steps.chunk, chunks))

    def beat(self, tasks=()):
        """Send a heartbeat which says that it holds these tasks and no others."""
        return self.connection.call(self.consumer.heartbeat(list(tasks), self.instances, False))

    def lost_among(self, tasks):
        """Send a heartbeat, and return those of the tasks that it says have been taken away."""
        lost = self.beat(tasks).lost
        return [task for task in tasks if task in lost]

    def purged_among(self, tasks):
        """Send a heartbeat, and return those of the tasks that a purge has asked for."""
        purged = self.beat(tasks).purged
        return [task for task in tasks if task in purged]

    def set_instances(self, *instances):
        self.instances = dict.fromkeys(instances, True)
        self.beat()
        self.upkeep()

    def reload_phase(self, model_state):
        """State its model, and return the phase that the reload is in after that."""
        return self.connection.call(self.consumer.state_model(model_state))[1].phase

    def has_backlog(self):
        return self.connection.call(self.consumer.has_backlog())

    def leave(self):
        """Make one call. Returns False while more remains to hand back."""
        return self.connection.call(self.consumer.leave())

    def upkeep_once(self):
        """Returns the seconds until more is due."""
        return self.connection.call(self.consumer.upkeep()).due_in_s

    def upkeep(self):
        while self.upkeep_once() == 0:
            pass

    def read_inbox(self):
        return self.connection.call(inbox.read(self.consumer.keys))

    def admit_from(self, page, sent):
        self.run(inbox.admit(self.consumer.keys, page, sent))

    def admit_inbox_once(self):
        """Returns how many entries remain."""
        page = self.read_inbox()
        self.admit_from(page, page.sent)
        return page.length - len(page.sent)

    def admit_inbox(self):
        while self.admit_inbox_once():
            pass


def inputs(tasks):
    return [codec.decode(task.input, task.codec) for task in tasks]
