"""A seeded, bounded storm. `make chaos` runs the long one; STORM_SEED picks another."""

import json
import os
import random
import signal
import time
from collections import Counter

import psutil

from support.checker import faults_in
from support.waiting import until

TASKS, FAULTS = (100_000, 125) if os.environ.get("STORM") == "long" else (9_600, 12)
KINDS = ["SIGKILL", "SIGSTOP", "SIGTERM", "instance crash", "cut connections", "Redis kill"]
AUDIT = "jitney:{q}:results:audit"


class Storm:
    def __init__(self, rig, rng):
        rig.main = rig.server("appendonly yes", "appendfsync always")
        self.rig, self.rng, self.proxy = rig, rng, rig.proxy()
        self.queue = rig.queue(url=self.proxy.url)
        self.workers = [self.start() for _ in range(3)]
        self.paused = {}
        self.accepted, self.handles = {}, []

    def start(self):
        # Attempts are plenty, so that a task which the storm hits again and again still succeeds.
        settings = {"lease_s": 2, "max_attempts": 20, "option": "batch_s=0.04"}
        return self.rig.worker(redis_url=self.proxy.url, wait=False, **settings)

    def mend(self):
        for worker, resume_at in list(self.paused.items()):
            if time.monotonic() > resume_at:
                worker.signal(signal.SIGCONT)
                del self.paused[worker]
        self.workers = [w if w.process.poll() is None else self.start() for w in self.workers]

    def at_work(self):
        """The workers that are running a batch now."""
        self.mend()
        busy = {name.partition("/")[0] for name, count in self.rig.consumers().items() if count < 1}
        return [w for w in self.workers if w.name in busy and w not in self.paused]

    def send(self, count):
        texts = [f"t{len(self.accepted) + number}" for number in range(count)]
        options = {"reply_to": "audit", "tenant": self.rng.choice("abc")}
        options["priority"] = self.rng.choice(["high", "normal", "low"])
        plain, rest = texts[: count // 8], texts[count // 8 :]
        with self.rig.redis.pipeline(transaction=False) as pipeline:
            for text in [*plain, *plain[:10]]:
                pipeline.xadd(
                    "jitney:{q}:tasks", {"input": json.dumps(text), "id": text, **options}
                )
            pipeline.execute()
        tasks = self.queue.submit_many(rest, **options)
        self.handles += tasks
        ids = [*plain, *(task.id for task in tasks)]
        self.accepted |= dict(zip(ids, map(str.upper, texts), strict=True))

    def strike(self, kind, worker):
        if kind == "Redis kill":
            self.rig.main.kill()
            self.rig.main.start()
        elif kind == "cut connections":
            self.proxy.cut()
        elif kind == "instance crash":
            for child in worker.children():
                try:
                    child.kill()
                except psutil.NoSuchProcess:
                    continue
        else:
            worker.signal(getattr(signal, kind))
            if kind == "SIGSTOP":
                self.paused[worker] = time.monotonic() + self.rng.uniform(0.5, 4)
            else:
                worker.process.wait(60)


def test_every_accepted_task_has_exactly_one_correct_result(rig):
    rng = random.Random(int(os.environ.get("STORM_SEED", "1")))
    storm, struck, mid_batch = Storm(rig, rng), Counter(), 0
    while struck.total() < FAULTS:
        for kind in rng.sample(KINDS, len(KINDS))[: FAULTS - struck.total()]:
            until(lambda: storm.mend() or rig.figures().waiting < TASKS // FAULTS, 120)
            storm.send(TASKS // FAULTS)
            victims = until(lambda: storm.at_work() or not rig.figures().waiting, 120)
            mid_batch += victims is not True
            able = [worker for worker in storm.workers if worker not in storm.paused]
            storm.strike(kind, rng.choice(able if victims is True else victims))
            struck[kind] += 1
    until(lambda: storm.mend() or not (storm.paused or any(rig.figures()[:2])), 120)

    assert len(storm.accepted) == TASKS
    assert faults_in(rig.redis, AUDIT, storm.accepted) == []
    assert all(task.result(60) == storm.accepted[task.id] for task in storm.handles)
    rig.assert_drained()
    runs_repeated = len(rig.seen()) - TASKS
    assert runs_repeated > 0, "no fault met a running batch"
    print(f"\n{TASKS} tasks; {dict(struck)}; {mid_batch} mid-batch; {runs_repeated} runs repeated")

    # The checker is itself checked, on this very stream.
    (lost_at, lost), (_, doubled), (wrong_at, wrong) = rig.redis.xrange(AUDIT, count=3)
    rig.redis.xdel(AUDIT, lost_at, wrong_at)
    rig.redis.xadd(AUDIT, doubled)
    rig.redis.xadd(AUDIT, wrong | {b"output": doubled[b"output"], b"codec": doubled[b"codec"]})
    planted = {"lost": lost, "doubled": doubled, "wrong": wrong}
    assert sorted(faults_in(rig.redis, AUDIT, storm.accepted)) == sorted(
        (kind, fields[b"id"].decode()) for kind, fields in planted.items()
    )
