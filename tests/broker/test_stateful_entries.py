"""Every kind of change to the tasks of entries, in any order, on two queues that hand results on.

Each input is a task's number and its stage, and each output is the input of the next stage.
"""

import itertools
import os
from collections import Counter

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from jitney.base.records import Failure
from jitney.base.values import codec
from support.hand import Hand, inputs
from support.hand_clients import HandProducer
from support.waiting import until

EXAMPLES = int(os.environ.get("STATEFUL_EXAMPLES", "60"))
QUEUE_OF = {"v": "q", "w": "q", "x": "b"}
LIMITS = {
    "q": {"max_queue_size": 30, "max_tenant_share": 0.7, "max_batch_size": 4, "max_attempts": 2},
    "b": {"max_queue_size": 3, "max_batch_size": 4, "max_attempts": 2},
}
SHORT_S = 0.001

queues, workers = st.sampled_from("qqb"), st.sampled_from("vwx")
tenants = st.sampled_from(["a", "b c"])
routes = st.sampled_from([(), (), ("b",), ("q",), ("b", "q")])
patterns = st.lists(st.booleans(), min_size=1, max_size=5).filter(any)
"""Which of some tasks are picked. It is repeated for as many as there are."""


def pick(items, pattern):
    return list(itertools.compress(items, itertools.cycle(pattern)))


def places(tasks):
    return [tuple(place) for place in inputs(tasks)]


class Machine(RuleBasedStateMachine):
    def __init__(self, rig, forward, operators, happened):
        super().__init__()
        rig.redis.flushall()
        self.rig, self.forward, self.operators, self.happened = rig, forward, operators, happened
        self.hands = {name: self.new_hand(name) for name in QUEUE_OF}
        self.held = {name: [] for name in QUEUE_OF}
        self.producer, self.numbers = HandProducer(rig.url), itertools.count()
        self.tasks, self.jobs = {}, {}
        """The number and the options of each task by its id; the rows and the route of each job."""
        self.completed, self.cancelled, self.purged, self.expired = set(), set(), set(), set()
        self.late_pages, self.notices_dropped = [], 0

    def new_hand(self, name):
        queue = QUEUE_OF[name]
        return Hand(self.rig.url, name, instances=[f"{name}/0"], queue=queue, **LIMITS[queue])

    def results(self):
        return [(one["id"].encode(), one) for one in self.rig.results(0, "all")]

    def release(self, worker, pattern):
        tasks = pick(self.held[worker], pattern)
        self.held[worker] = [task for task in self.held[worker] if task not in tasks]
        return tasks

    @rule(
        count=st.integers(1, 8),
        has_ids=st.booleans(),
        tenant=tenants,
        then=routes,
        notify=st.sampled_from([None, "n"]),
        priority=st.sampled_from(["high", "normal"]),
        delay=st.sampled_from([0, 0, SHORT_S]),
        ttl=st.sampled_from([None, 1e6]),
        batch_key=st.sampled_from(["", "", "k"]),
        instance=st.sampled_from([None, None, "w/0"]),
    )
    def submit(self, count, has_ids, **options):
        numbers = list(itertools.islice(self.numbers, count))
        values, options = [[number, 0] for number in numbers], options | {"reply_to": "all"}
        if has_ids:
            ids = [b"%d" % number for number in numbers]
            admission = self.producer.prepare_with_ids(ids, values, **options)
        else:
            admission = self.producer.prepare(values, **options)
        refused = self.producer.refusals(admission)
        assert self.producer.refusals(admission).keys() == refused.keys()
        self.happened["refused"] += len(refused)
        for index, task_id in enumerate(admission.ids):
            if index not in refused:
                self.tasks[task_id] = numbers[index], options

    @rule(count=st.sampled_from([3, 66]), tenant=tenants, then=routes)
    def submit_job(self, count, tenant, then):
        if not self.jobs:
            numbers = list(itertools.islice(self.numbers, count))
            rows = [[number, 0] for number in numbers]
            self.jobs[self.rig.queue().submit_job(rows, tenant=tenant, then=then)] = numbers, then

    @rule(worker=workers, room=st.integers(1, 9))
    def pull(self, worker, room):
        tasks = self.hands[worker].pull(room, {f"{worker}/0": room}, may_try=True)
        in_hand = {place for held in self.held.values() for place in places(held)}
        assert not {*places(tasks)} & (in_hand | self.completed)
        assert not {task.id for task in tasks} & dict(self.results()).keys()
        self.held[worker] += tasks

    @rule(worker=workers, pattern=patterns)
    def start(self, worker, pattern):
        self.hands[worker].start(pick(self.held[worker], pattern))

    @rule(worker=workers, room=st.integers(1, 9), pattern=patterns)
    def finish(self, worker, room, pattern):
        self.pull(worker, room)
        tasks = self.release(worker, pattern)
        outputs = [codec.encode([number, stage + 1]) for number, stage in places(tasks)]
        self.happened["fenced"] += self.hands[worker].end(list(zip(tasks, outputs, strict=True)))
        self.completed.update(places(tasks))

    @rule(
        worker=workers,
        room=st.integers(1, 9),
        pattern=patterns,
        way=st.sampled_from(["hand back", "crash", "retry", "retry later"]),
    )
    def let_go(self, worker, room, pattern, way):
        self.pull(worker, room)
        hand, tasks = self.hands[worker], self.release(worker, pattern)
        if way == "hand back":
            hand.hand_back(tasks)
        elif way == "crash":
            for task in tasks:
                hand.crash(task)
        else:
            hand.retry_later(tasks, SHORT_S if way == "retry later" else 0)
        self.happened[way] += len(tasks)

    @rule(worker=workers, pattern=patterns)
    def fail(self, worker, pattern):
        self.pull(worker, 9)
        failure = Failure("error", "handler_error", "no")
        self.hands[worker].end([(task, failure) for task in self.release(worker, pattern)])

    @rule(worker=workers)
    def beat(self, worker):
        hand = self.hands[worker]
        answer = hand.beat(self.held[worker])
        hand.hand_back(answer.purged)
        gone = answer.lost | answer.purged
        self.held[worker] = [task for task in self.held[worker] if task not in gone]
        self.happened["recalled by a purge"] += len(answer.purged)
        hand.upkeep()

    @rule(worker=workers)
    def die(self, worker):
        dead, inside = self.hands[worker], self.rig.inside(QUEUE_OF[worker])
        inside.expire_leases(dead)
        inside.end_grace_period()
        dead.upkeep()
        tasks = self.release(worker, [True])
        assert dead.finish(tasks) == len(tasks)
        dead.connection.close()
        self.hands[worker] = self.new_hand(worker)
        self.happened["reclaimed"] += len(tasks)

    @rule(pattern=patterns, last=st.integers(1, 12))
    def cancel(self, pattern, last):
        ids = pick(list(self.tasks)[-last:], pattern)
        answers = zip(ids, self.producer.cancel(ids), strict=True)
        self.cancelled.update(task_id for task_id, answer in answers if answer == "cancelled")

    @rule(worker=workers, pattern=patterns)
    def cancel_what_is_held(self, worker, pattern):
        self.pull(worker, 4)
        self.cancel(pattern, 12)
        self.finish(worker, 1, [True])

    @rule(pattern=patterns)
    def forget(self, pattern):
        before = dict(zip(self.tasks, self.producer.outcomes(list(self.tasks)), strict=True))
        freed = pick([task_id for task_id, _ in self.results()], pattern)
        self.producer.free(freed)
        for task_id, outcome in zip(before, self.producer.outcomes(list(before)), strict=True):
            if before[task_id] != "delayed":
                assert outcome == (None if task_id in freed else before[task_id])
        self.happened["freed"] += len(freed)

    @rule(choice=st.integers(0, 100))
    def expire(self, choice):
        ended = dict(self.results())
        timed = [one for one, (_, own) in self.tasks.items() if own["ttl"] and one not in ended]
        if timed:
            task_id = timed[choice % len(timed)]
            self.rig.inside().pass_deadline(task_id)
            self.expired.update(t for t in timed if self.tasks[t][1] is self.tasks[task_id][1])
            self.hands["v"].upkeep()

    @rule(queue=queues, tenant=tenants)
    def purge(self, queue, tenant):
        operator = self.operators[queue]
        self.notices_dropped += operator.drop_held("notice", tenant.encode())
        operator.purge(tenant.encode())
        self.purged.update(one for one, (_, own) in self.tasks.items() if own["tenant"] == tenant)

    @rule(worker=workers, tenant=tenants)
    def purge_what_is_held(self, worker, tenant):
        self.pull(worker, 4)
        self.purge(QUEUE_OF[worker], tenant)
        self.beat(worker)

    @rule(queue=queues)
    def deliver(self, queue):
        self.forward(queue)

    @rule(queue=queues, is_sent=st.booleans())
    def deliver_a_page_and_die(self, queue, is_sent):
        self.rig.inside(queue).make_deliveries_due()
        if send := self.forward.collect_and_die(queue):
            self.late_pages.append(send)
            if is_sent:
                send()

    @rule()
    def send_pages_late(self):
        for send in self.late_pages[-3:]:
            self.happened["sent late"] += send()

    @invariant()
    def indexes_and_totals_follow_from_the_records(self):
        for queue in LIMITS:
            self.rig.inside(queue).assert_consistent()

    def is_drained(self):
        for worker in self.hands:
            self.beat(worker)
            self.finish(worker, 100, [True])
        self.forward("q", "b", "q")
        figures = [self.rig.figures(queue) for queue in LIMITS]
        return not any(one.waiting or one.delayed or one.held for one in figures)

    def teardown(self):
        until(self.is_drained, 20)
        self.send_pages_late()
        assert self.is_drained()
        for queue in LIMITS:
            self.rig.assert_drained(queue)
        self.rig.inside("n").assert_consistent()
        self.check_results()
        self.check_notices()
        self.check_jobs()
        for hand in self.hands.values():
            hand.connection.close()

    def check_results(self):
        assert sorted(task_id for task_id, _ in self.results()) == sorted(self.tasks)
        for task_id, result in self.results():
            (number, options), status = self.tasks[task_id], result["status"]
            self.happened[f"{'chain' if options['then'] else 'task'} {status}"] += 1
            assert status == "cancelled" or task_id not in self.cancelled
            if status == "ok":
                output = codec.decode(result["output"].encode(errors="surrogateescape"))
                assert output == [number, 1 + len(options["then"])]
            elif status != "error":
                causes = {"cancelled": self.cancelled | self.purged, "expired": self.expired}
                assert task_id in causes[status]

    def check_notices(self):
        notices = self.rig.inside("n").waiting_inputs()
        told = Counter((one["id"].encode(), one["status"], one["tenant"]) for one in notices)
        due = Counter(
            (task_id, result["status"], options["tenant"])
            for task_id, result in self.results()
            if (options := self.tasks[task_id][1])["notify"]
        )
        assert told <= due
        assert (due - told).total() <= self.notices_dropped
        self.happened["notices"] += len(notices)

    def check_jobs(self):
        for job, (numbers, then) in self.jobs.items():
            assert job.status()["state"] == "done"
            for number, output in zip(numbers, job.results(return_exceptions=True), strict=True):
                assert isinstance(output, Exception) or output == [number, 1 + len(then)]
                self.happened["rows"] += 1


def test_each_task_ends_once_and_all_follows_from_the_records(rig, forward, operator_of):
    happened, operators = Counter(), {queue: operator_of(queue) for queue in LIMITS}
    run_state_machine_as_test(
        lambda: Machine(rig, forward, operators, happened),
        settings=settings(max_examples=EXAMPLES, stateful_step_count=60, phases=[Phase.generate]),
    )
    statuses = itertools.product(("task", "chain"), ("ok", "error", "cancelled", "expired"))
    assert happened.keys() >= {" ".join(one) for one in statuses}, happened
    assert all(happened.values()), happened
