"""Workers' RequestSchedulers before a server, on a virtual clock. A list stands for the backlog."""

import heapq
import math
from collections import Counter, deque
from functools import partial
from itertools import count

from jitney.base.records import Ending, Failure, HeldTask, Refusal
from jitney.models.proxy.canary import Canary
from jitney.models.proxy.requests import Request
from jitney.scheduler import BatchPolicy
from jitney.scheduler.remote import RequestScheduler, Throttle

OK = b"ok"
BAD_REQUEST = Failure("error", "http_400", "")
REQUEST = Request("/completions", b"{}", streams=False, is_whole=True)


def refusal(kind, retry_after=None):
    return Failure("error", "x", kind, retry=True, delay_s=retry_after, refusal=Refusal(kind, kind))


def token_bucket(rate, burst, retry_after=None):
    tokens, last = burst, 0.0

    def answer(_, now):
        nonlocal tokens, last
        tokens, last = min(burst, tokens + (now - last) * rate), now
        if tokens < 1:
            return refusal("limited", retry_after)
        tokens -= 1
        return OK

    return answer


def fixed_window(limit, window_s, retry_after=None):
    """With `retry_after` "exact", it tells the whole seconds that are left of the window."""
    counts = Counter()

    def answer(_, now):
        counts[now // window_s] += 1
        if counts[now // window_s] <= limit:
            return OK
        left = math.ceil(window_s - now % window_s)
        return refusal("limited", left if retry_after == "exact" else retry_after)

    return answer


def sliding_window(limit, window_s, retry_after=None):
    taken = deque()

    def answer(_, now):
        while taken and taken[0] <= now - window_s:
            taken.popleft()
        if len(taken) >= limit:
            return refusal("limited", retry_after)
        taken.append(now)
        return OK

    return answer


class _InstantCanary(Canary):
    """The real canary's rules, but for one that takes no time."""

    def __init__(self):
        super().__init__(None, 0)

    async def _send(self, _):
        answer = self.post()
        return None if answer == OK else answer

    def check_now(self, failure, task):
        try:
            self.check(failure, REQUEST, task).send(None)
        except StopIteration as done:
            return done.value


class Simulation:
    """`servers` has a function of an input and the time for each worker, which gives the answer."""

    def __init__(
        self, *servers, slots=32, answer_s=0.02, refusal_s=0.004, max_attempts=3, canaries=True
    ):
        self.now = 0.0
        self.requests = []
        """The time, input and answer of each."""
        self.ended = {}
        """For each input's number, its outcome and its attempts, in the order of their ends."""
        self._servers, self._max_attempts, self._sends_canaries = servers, max_attempts, canaries
        self.answer_s, self.refusal_s = answer_s, refusal_s
        policy = BatchPolicy(slots, concurrency=slots, unbatched=True)
        self.workers = [RequestScheduler(policy, lambda _: True, None, Throttle()) for _ in servers]
        self._canaries = {worker: _InstantCanary() for worker in self.workers}
        for worker in self.workers:
            worker.open("i")
        self._backlog, self._events, self._numbers, self._total = [], [], count(), 0

    def submit(self, inputs, at=0.0):
        for value in inputs:
            self._total += 1
            task = HeldTask(0, self._total, b"%d" % self._total, str(value).encode())
            self._later(at, self._hand_back, [task])
        return self

    def run(self, until=3600.0):
        while len(self.ended) < self._total:
            wake_at = min(map(self._advance, [*self.workers, *self.workers]))
            next_at = min(wake_at, self._events[0][0] if self._events else math.inf)
            if next_at > until:
                self.now = until
                break
            self.now = next_at
            while self._events and self._events[0][0] <= self.now:
                _, _, act, arguments = heapq.heappop(self._events)
                act(*arguments)
        return self

    @property
    def failed(self):
        return sorted(number for number, (outcome, _) in self.ended.items() if outcome != OK)

    @property
    def attempts_spent(self):
        return sum(attempts for _, attempts in self.ended.values())

    @property
    def refused_share(self):
        return sum(answer != OK for _, _, answer in self.requests) / len(self.requests)

    def _later(self, at, act, *arguments):
        heapq.heappush(self._events, (at, next(self._numbers), act, arguments))

    def _hand_back(self, tasks):
        for task in tasks:
            heapq.heappush(self._backlog, (task.ticket, task))

    def _admit_anew(self, task):
        task.ticket = self._total + next(self._numbers)
        self._hand_back([task])

    def _advance(self, worker):
        for _ in range(1000):
            plan = worker.plan(self.now)
            self._hand_back(plan.returned)
            for batch in plan.started:
                self._send(worker, *batch.tasks.values())
            demand = worker.demand()
            others_idle = any(one.demand().idle for one in self.workers if one is not worker)
            room = min(demand.idle_room if others_idle else demand.room, len(self._backlog))
            pulled = [heapq.heappop(self._backlog)[1] for _ in range(room)]
            for task in pulled:
                task.key = next(self._numbers)
            worker.add(pulled)
            if others_idle and not pulled:
                self._hand_back(worker.surplus(self.now))
            if not pulled:
                return plan.wake_at
        raise AssertionError("the worker pulls and hands back without end")

    def _send(self, worker, task):
        server = self._servers[self.workers.index(worker)]
        answer = server(task.input.decode(), self.now)
        self.requests.append((self.now, task.input.decode(), answer))
        canary = self._canaries[worker]
        canary.post = partial(server, "canary", self.now)
        if answer == OK:
            canary.succeeded(REQUEST)
        elif self._sends_canaries:
            answer = canary.check_now(answer, task)
        took_s = self.answer_s if answer == OK else self.refusal_s
        self._later(self.now + took_s, self._answered, worker, task, answer)

    def _answered(self, worker, task, answer):
        worker.finish("i", [task.key], self.now)
        verdicts = worker.throttle.judge([Ending(task, answer)], self.now)
        self._hand_back(verdicts.returned)
        for _, delay_s in verdicts.postponed:
            self._later(self.now + delay_s, self._admit_anew, task)
        if not verdicts.standing:
            return
        outcome = verdicts.standing[0].outcome
        task.attempts += outcome != OK
        if outcome == OK or not outcome.retry or task.attempts == self._max_attempts:
            self.ended[int(task.id) - 1] = outcome, task.attempts
        else:
            self._later(self.now + (outcome.delay_s or task.attempts), self._admit_anew, task)
