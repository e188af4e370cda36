"""The pure scheduler on a virtual clock, with instances that finish when they are told to."""

import itertools
import math

from jitney.base.records import HeldTask
from jitney.scheduler import BatchPolicy, BatchScheduler


def shared_consumers(scheduler):
    return sum(max(0, scheduler.consumers(instance)) for instance in scheduler._instances)


def waiting_size(scheduler):
    """By the local queue's running totals, from which the demand is made."""
    return scheduler._waiting.total() + sum(map(scheduler._waiting.total, scheduler._instances))


class Clockwork:
    def __init__(self, max_size, wait_s=0.0, preferred=(), instances="0", instant=False, **overlap):
        self.scheduler = BatchScheduler(
            BatchPolicy(max_size, wait_s, preferred, **overlap), lambda batch: True
        )
        for instance in instances:
            self.scheduler.open(instance)
        self.now, self.wake_at = 0.0, math.inf
        self._instant = instant
        self._tickets = itertools.count()
        self.started = []
        """(time, instance, tasks) for each batch."""
        self.expired = []

    def task(self, name="", ttl=math.inf, **options):
        ticket = next(self._tickets)
        times = {"admitted_at": self.now, "deadline": self.now + ttl}
        return HeldTask(ticket, ticket, str(name).encode(), **times | options)

    def arrive(self, *tasks):
        self.scheduler.add(list(tasks))
        self.plan()

    def sizes_arrive(self, *sizes):
        self.arrive(*(self.task(size=size) for size in sizes))

    def finish(self, *instances, then=()):
        for instance in instances:
            batch = next(b for b in self.scheduler.batches() if b.instance == instance)
            self.scheduler.finish(instance, list(batch.tasks), self.now)
        self.arrive(*then)

    def batch_of(self, name):
        batches = self.scheduler.batches()
        return next(b for b in batches if name.encode() in [t.id for t in b.tasks.values()])

    def end(self, name):
        """Finish the batch that has this task, wherever it stands among the instance's."""
        batch = self.batch_of(name)
        self.scheduler.finish(batch.instance, list(batch.tasks), self.now)
        self.plan()

    def release(self, name, paused=False):
        batch = self.batch_of(name)
        self.scheduler.release(batch.instance, batch.number, self.now, paused)
        self.plan()

    def run_until(self, time):
        while self.wake_at <= time:
            self.now = self.wake_at
            self.plan()
        self.now = time

    def plan(self):
        plan = self.scheduler.plan(self.now)
        self.wake_at = plan.wake_at
        self.started += [(self.now, b.instance, list(b.tasks.values())) for b in plan.started]
        self.expired += [(self.now, task) for task in plan.expired]
        if self._instant and plan.started:
            self.finish(*(batch.instance for batch in plan.started))

    def sizes(self):
        return [(round(at, 6), [task.size for task in tasks]) for at, _, tasks in self.started]

    def names(self):
        return [(at, "".join(task.id.decode() for task in tasks)) for _, at, tasks in self.started]

    def counts(self, *instances):
        return shared_consumers(self.scheduler), *map(self.scheduler.consumers, instances)
