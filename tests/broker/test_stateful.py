"""The real broker and the real scheduler, stepped together against a plain model."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from jitney import QueueFull, TaskRejected
from jitney.base.records import EXPIRED
from jitney.scheduler import BatchPolicy, BatchScheduler
from support.clockwork import waiting_size
from support.hand import Hand, inputs
from support.hand_clients import HandProducer

LIMIT, MAX_SIZE = 9, 4
INSTANCES = ["w/0", "w/1", "w/2"]
choices = st.integers(0, 100)


def test_totals_counts_and_order_hold_after_every_step(rig):
    names = (f"q{number}" for number in itertools.count())
    happened = Counter()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.name = next(names)
            limits = {"max_queue_size": LIMIT, "max_batch_size": MAX_SIZE}
            self.hand = Hand(rig.url, queue=self.name, instances=INSTANCES[:1], **limits)
            self.queue, self.producer = rig.queue(self.name), HandProducer(rig.url, self.name)
            self.scheduler = BatchScheduler(BatchPolicy(MAX_SIZE), revoke=lambda batch: True)
            self.scheduler.open(INSTANCES[0])
            self.tasks, self.options, self.state = [], [], []
            self.promised = set()

        def numbers(self, *states):
            return [number for number, state in enumerate(self.state) if state in states]

        def pinned_to(self, number):
            instance = self.options[number]["instance"]
            return instance if instance in self.hand.instances else None

        def settle(self):
            """Pull and plan until nothing moves, as a worker does."""
            while True:
                plan = self.scheduler.plan(0)
                for batch in plan.started:
                    tasks = list(batch.tasks.values())
                    self.hand.start(tasks)
                    self.check_batch(batch, inputs(tasks))
                pulled = self.hand.pull_for(self.scheduler.demand()).tasks
                if not pulled:
                    return
                self.scheduler.add(pulled)

        def check_batch(self, batch, numbers):
            assert sum(self.options[number]["size"] for number in numbers) <= MAX_SIZE
            assert len({self.options[number]["batch_key"] for number in numbers}) == 1
            for number in numbers:
                assert self.state[number] == "waiting"
                assert self.pinned_to(number) in (None, batch.instance)
                self.state[number] = "running"

        @rule(
            count=st.integers(1, 4),
            size=st.integers(1, MAX_SIZE),
            tenant=st.sampled_from("ab"),
            priority=st.sampled_from(["high", "normal", "normal", "low"]),
            batch_key=st.sampled_from(["", "", "k"]),
            instance=st.sampled_from([None, None, None, *INSTANCES]),
        )
        def submit(self, count, **options):
            for _ in range(count):
                known = options["instance"] in (None, *self.hand.instances)
                fits = len(self.numbers("waiting")) < LIMIT
                try:
                    self.tasks.append(self.queue.submit(len(self.tasks), ttl=1e6, **options))
                    outcome = "admitted"
                    self.options.append(dict(options))
                    self.state.append("waiting")
                except TaskRejected as error:
                    outcome = "full" if isinstance(error, QueueFull) else "unknown"
                assert outcome == ("unknown" if not known else "admitted" if fits else "full")
                happened[outcome] += 1
            self.settle()

        @rule(choice=choices)
        def finish(self, choice):
            if running := [b for b in self.scheduler.batches() if b.started_at is not None]:
                self.complete(running[choice % len(running)])
                self.settle()

        def complete(self, batch):
            tasks = self.scheduler.finish(batch.instance, list(batch.tasks), 0)
            fenced = self.hand.finish(tasks)
            assert fenced == sum(self.state[number] == "cancelled" for number in inputs(tasks))
            for number in set(inputs(tasks)) & set(self.numbers("running")):
                self.state[number] = "ok"

        @rule(choice=choices)
        def cancel(self, choice):
            if live := self.numbers("waiting", "running"):
                number = live[choice % len(live)]
                self.producer.cancel([self.tasks[number].id.encode()])
                lost = self.hand.lost_among(list(self.scheduler.held()))
                self.scheduler.withdraw(lambda task: task in lost, 0)
                happened[f"cancelled while {self.state[number]}"] += 1
                self.state[number] = "cancelled"
                self.settle()

        @rule(choice=choices)
        def expire(self, choice):
            """Move one task's deadline into the past, in Redis and in the worker."""
            if waiting := self.numbers("waiting"):
                number = waiting[choice % len(waiting)]
                task_id = self.tasks[number].id.encode()
                rig.inside(self.name).pass_deadline(task_id)
                self.hand.upkeep()
                held = self.scheduler.withdraw(lambda task: task.id == task_id, 0)
                self.hand.end([(task, EXPIRED) for task in held])
                happened["expired in the worker" if held else "expired in Redis"] += 1
                self.state[number] = "expired"
                self.settle()

        @rule(instance=st.sampled_from(INSTANCES))
        def scale(self, instance):
            if instance not in self.hand.instances:
                self.hand.instances[instance] = True
                self.scheduler.open(instance)
            else:
                self.scheduler.close(instance, 0)
                for batch in [b for b in self.scheduler.batches() if b.instance == instance]:
                    self.complete(batch)
                assert self.scheduler.remove(instance) == []
                del self.hand.instances[instance]
                for options in self.options:
                    if options["instance"] == instance:
                        options["instance"] = None
                self.hand.hand_back(self.scheduler.withdraw(lambda _: True, 0))
                happened["removed"] += 1
            self.hand.beat(self.scheduler.held())
            self.hand.upkeep()
            self.settle()

        @rule()
        def hand_back(self):
            surplus = self.scheduler.surplus(0)
            self.hand.hand_back(surplus)
            happened["handed back"] += len(surplus)
            self.settle()

        @invariant()
        def indexes_follow_from_the_records(self):
            rig.inside(self.name).assert_consistent()

        @invariant()
        def totals_and_counts_are_exact(self):
            waiting, figures = self.numbers("waiting"), rig.figures(self.name)
            assert (figures.waiting, figures.running) == (
                len(waiting),
                len(self.numbers("running")),
            )
            expected = Counter(self.options[number]["tenant"].encode() for number in waiting)
            assert rig.waiting_by_tenant(self.name) == expected

            batches = list(self.scheduler.batches())
            promised = {task for batch in batches for task in batch.tasks.values()}
            unpromised = [task for task in self.scheduler.held() if task not in promised]
            assert waiting_size(self.scheduler) == sum(task.size for task in unpromised)
            for instance in self.hand.instances:
                own = sum(batch.instance == instance for batch in batches)
                assert self.scheduler.consumers(instance) == 1 - own >= -1

        @invariant()
        def no_instance_idles_beside_a_task_that_it_could_run(self):
            for instance in self.hand.instances:
                if self.scheduler.consumers(instance) > 0:
                    assert not [
                        n for n in self.numbers("waiting") if self.pinned_to(n) in (None, instance)
                    ]

        @invariant()
        def the_order_of_arrival_decides_among_equals(self):
            """No task is promised to an instance while an older one of its kind waits for one."""
            batches = self.scheduler.batches()
            promised = set(inputs(task for batch in batches for task in batch.tasks.values()))
            fresh = promised - self.promised
            self.promised = promised

            def kind(number):
                options = self.options[number]
                return (
                    options["tenant"],
                    options["priority"],
                    options["batch_key"],
                    self.pinned_to(number),
                )

            for older in set(self.numbers("waiting")) - promised:
                assert not [n for n in fresh if n > older and kind(n) == kind(older)]

        def teardown(self):
            if not self.hand.instances:
                self.scale(INSTANCES[0])
            while any(self.scheduler.batches()):
                self.finish(0)
            assert [task.status() for task in self.tasks] == self.state
            rig.assert_drained(self.name)
            self.queue.close()

    run_state_machine_as_test(Machine, settings=settings(max_examples=60, stateful_step_count=50))
    assert len(+happened) == 9, happened
