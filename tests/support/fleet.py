"""Workers on a virtual clock: a real Redis, scheduler and ledger, and devices that only count time.

Each input is the seconds that it takes, and then what it does: "", "raise" or "crash".
"""

import math
from collections import Counter
from typing import NamedTuple

from jitney.broker.consumer import steps
from jitney.scheduler import BatchPolicy, BatchScheduler
from jitney.scheduler.charges import Ledger
from jitney.scheduler.crash_policy import blame

from .hand import Hand, inputs
from .hand_clients import HandProducer

OVERHEAD_S, RELOAD_S = 0.004, 0.5


class Ran(NamedTuple):
    began: float
    ended: float
    tasks: list


def seconds_for(values):
    """A batch that raises is halved until the bad inputs are alone."""
    seconds, half = OVERHEAD_S + sum(cost for cost, _ in values), len(values) // 2
    if half and any(does == "raise" for _, does in values):
        seconds += seconds_for(values[:half]) + seconds_for(values[half:])
    return seconds


class _Worker:
    def __init__(self, hand, policy):
        self.hand, self.ledger = hand, Ledger()
        self.scheduler = BatchScheduler(policy, lambda batch: True)
        self.scheduler.open("0")
        self.batch, self.free_at = None, math.inf

    def sync(self, now):
        """Make round trips until the instance has all that it can get."""
        while True:
            self.hand.report(map(steps.charge, self.ledger.take()))
            pulled = self.hand.pull_for(self.scheduler.demand())
            for task, (_, _, *sent_at) in zip(pulled.tasks, inputs(pulled.tasks), strict=True):
                task.admitted_at = sum(sent_at)
            self.scheduler.note_left(pulled.first_left)
            self.scheduler.add(pulled.tasks)
            if not (self.plan(now) or pulled.stopped == "capped"):
                return

    def plan(self, now):
        plan = self.scheduler.plan(now)
        for batch in plan.started:
            values = [value[:2] for value in inputs(batch.tasks.values())]
            self.batch, self.free_at = batch, now + seconds_for(values)
        return plan.send

    def end(self, now):
        """Returns the batch that has ended, unless it has crashed or this was a reload."""
        batch, self.batch, self.free_at = self.batch, None, math.inf
        if not batch:
            self.ledger.reloaded("0", now)
            self.scheduler.open("0")
            return None
        tasks = list(batch.tasks.values())
        does = [value[1] for value in inputs(tasks)]
        if "crash" in does:
            return self._crash(batch, now)
        self.scheduler.record_run(batch, now - batch.started_at, now)
        self.scheduler.finish("0", list(batch.tasks), now)
        for task, its in zip(tasks, does, strict=True):
            if its:
                self.ledger.failed(task, batch)
        self.ledger.batch_ran(batch, now - batch.started_at, now)
        self.hand.finish(tasks)
        self.plan(now)
        return Ran(batch.started_at, now, tasks)

    def _crash(self, batch, now):
        batches = self.scheduler.remove("0")
        guilty, suspects, innocent = blame(
            batches, {one.number for one in batches} - {batch.number}
        )
        self.ledger.crashed("0", [batch], now)
        for task in guilty:
            self.hand.crash(task)
        self.hand.report(steps.hand_back(suspects, True))
        self.hand.hand_back(innocent + self.scheduler.withdraw(lambda _: True, now))
        self.free_at = now + RELOAD_S


class Fleet:
    def __init__(self, rig, workers=1, queue="q", batch=16, target_s=None, **settings):
        policy = BatchPolicy(batch, latency_target_s=target_s)
        self._producer = HandProducer(rig.url, queue, rows=True)
        self.workers = [
            _Worker(Hand(rig.url, f"w{n}", queue=queue, max_batch_size=batch, **settings), policy)
            for n in range(workers)
        ]
        self.now = 0.0
        self.ran = []

    def send(self, values, **options):
        self._producer.send([(*value, self.now) for value in values], **options)

    def run_until(self, time):
        for worker in self.workers:
            worker.sync(self.now)
        while (worker := min(self.workers, key=lambda one: one.free_at)).free_at <= time:
            self.now = worker.free_at
            if ran := worker.end(self.now):
                self.ran.append(ran)
            worker.sync(self.now)
        self.now = time

    def seconds_by(self, field, since=0):
        """The device time of the batches that began since then, by their first task's field."""
        seconds = Counter()
        for began, ended, tasks in self.ran:
            seconds[getattr(tasks[0], field)] += (ended - began) * (began >= since)
        return seconds

    def tasks_by(self, field):
        return Counter(getattr(task, field) for ran in self.ran for task in ran.tasks)

    def latencies(self, priority, since=0):
        tasks = ((task, ran.ended) for ran in self.ran for task in ran.tasks)
        return sorted(
            ended - task.admitted_at
            for task, ended in tasks
            if task.priority == priority and task.admitted_at >= since
        )
