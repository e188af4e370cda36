"""A seeded, bounded storm. `make chaos` runs a long one; STORM_SEED picks another.

Half of its load is tasks, judged from a result stream, and half is rows that go through `map`.
Jobs bring a quarter as many rows again, and chains a sixteenth. The cache is on, and more tasks
and rows of jobs repeat a few inputs.
"""

import contextlib
import json
import math
import os
import random
import shutil
import signal
import time
from collections import Counter

import psutil
import pytest

from jitney import Queue, TaskNotFound
from support.checker import faults_in
from support.rig import SCRIPTED
from support.storm_chains import Chains
from support.storm_jobs import Jobs
from support.storm_maps import CRASHES, FORFEITS, POISONS, RAISES, RETRIES, Maps
from support.storm_usage import Accounts, hits_among
from support.waiting import until

FAULTS = int(os.environ.get("STORM_FAULTS", "13"))
TASKS = int(os.environ.get("STORM_TASKS", "10400")) // FAULTS * FAULTS
KINDS = ["SIGKILL", "SIGSTOP", "SIGTERM", "instance crash", "cut connections", "Redis kill"]
KINDS += ["empty restart", "scripts lost", "slow load", "leak", "stalled log", "reload", "swap"]
AUDIT = "jitney:{q}:results:audit"
ENDED = ("done", "failed", "abandoned")
REPEATED = "same"
CRASH_EVERY = 5
"""In calls of `map`. Such a row costs 21 instances. It is odd, so that both clients get them."""


class Storm:
    def __init__(self, rig, rng):
        rig.main = rig.server("appendonly yes", "appendfsync always")
        rig.forks = False  # Forks share such things as the seed of their hashes. A fleet does not.
        self.rig, self.rng, self.proxy = rig, rng, rig.proxy()
        self.queue = rig.queue(url=self.proxy.url)
        self.maps = Maps(self.proxy.url)
        self.jobs, self.chains = Jobs(self.queue), Chains(rig, self.queue)
        self.accounts = Accounts(rig.url)
        self.workers = [self.start() for _ in range(3)]
        self.paused = {}
        self.sent = 0
        self.accepted, self.handles = {}, []
        """Since Redis last lost its data."""
        self.forfeited = self.swaps = 0
        self.reloads = []

    def start(self):
        # Attempts are plenty, so that a task which the storm hits again and again still succeeds.
        settings = {"lease_s": 2, "max_attempts": 20, "option": "batch_s=0.04"}
        settings |= {"model_version": "v1", "mixed_versions": "refuse", "redis_url": self.proxy.url}
        settings |= {"cache_ttl_s": 600}
        handlers = [SCRIPTED]
        if len(self.rig.workers) % 2 == 0:  # These have room for one of two queues.
            handlers.append(f"other{len(self.rig.workers)}=support.handlers:echo")
            settings |= {"max_loaded": 1, "max_swap_wait_s": 0}
        return self.rig.worker(*handlers, wait=False, piped=True, **settings)

    def swap(self):
        """Make every worker that has a second queue give its device to that, and take it back."""
        for number, worker in enumerate(self.rig.workers):
            if number % 2 == 0 and worker in self.workers and worker not in self.paused:
                with Queue(f"other{number}", self.rig.url) as other:
                    task = other.submit(f"x{self.swaps}")
                    until(lambda task=task: self.mend() or task.status() == "ok", 120)
                self.swaps += 1

    def reload(self):
        """Every other reload is left running, for the next faults to strike."""

        def has_ended():
            return self.mend() or self.rig.admin().reload_progress().state in ENDED

        until(lambda: self.mend() or self.rig.figures().workers)
        self.rig.admin().reload()
        if len(self.reloads) % 2 == 0:
            until(has_ended, 120)
        self.reloads.append(self.rig.admin().reload_progress().state)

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

    def send(self, count, always_crash=False):
        texts = [f"t{self.sent + number}" for number in range(count)]
        self.sent += count
        rows = [f"j{text}" for text in texts[::4] + self.repeats()]
        self.jobs.submit(rows, self.rng, **self.lane(rows))
        for is_async in (False, True):
            crashes = always_crash or len(self.maps.calls) % CRASH_EVERY == 0
            self.send_rows(texts[is_async::4], is_async, crashes)
        self.send_tasks(texts[2::4] + texts[3::4])
        self.send_tasks(self.repeats(), plain=0)
        self.chains.submit(texts[::16], **self.lane(texts[::16], is_chain=True))

    def repeats(self):
        """Some values are new, so that their tasks share a run, and the others may be cached."""
        values = [f"{REPEATED}{start + n}" for start in (0, self.sent) for n in range(10)]
        return self.rng.choices(values, k=100)

    def lane(self, texts, is_chain=False):
        priority = self.rng.choice(["high", "normal", "low"])
        tenant = self.accounts.tenant(self.rng.choice("abc"), texts, is_chain)
        return {"tenant": tenant, "priority": priority}

    def send_rows(self, texts, is_async, crashes):
        poisons = [RAISES, RETRIES, CRASHES] if crashes else [RAISES, RETRIES]
        for poison in poisons:
            place = self.rng.choice([at for at, text in enumerate(texts) if ":" not in text])
            texts[place] = poison + texts[place]
        # With the small window, a call is still sending when faults strike.
        self.maps.start(texts, is_async, window=self.rng.choice([96, 1024]), **self.lane(texts))

    def send_tasks(self, texts, plain=1 / 8):
        """That share of them goes by XADD, with its text as its id."""
        options = {"reply_to": "audit", **self.lane(texts)}
        plain, rest = texts[: int(plain * len(texts))], texts[int(plain * len(texts)) :]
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

    def restart_empty(self):
        """What Redis has answered must be right, and no caller of the rest may be left waiting."""
        server, inside = self.rig.main, self.rig.inside()
        with (
            self.maps.losing_data(self.rig.admin()),
            self.jobs.losing_data(),
            self.chains.losing_data(),
        ):
            server.redis.client_pause(600_000, all=False)
            faults = faults_in(server.redis, AUDIT, self.accepted)
            inbox = server.redis.xrange("jitney:{q}:tasks")
            in_inbox = {fields[b"id"].decode() for _, fields in inbox}
            for kind, task_id in faults:
                assert kind == "lost", (kind, task_id)
                has_record = inside.task_expiry_s(task_id.encode()) == math.inf
                assert task_id in in_inbox or has_record, task_id
            self.accounts.lose_data()
            server.kill()
            shutil.rmtree(server.folder / "appendonlydir")
            server.start()
        for task in self.handles:
            with contextlib.suppress(TaskNotFound):
                assert task.result(60) == self.accepted[task.id]
        self.forfeited += len(faults)
        self.accepted, self.handles = {}, []

    def strike(self, kind, worker):
        if kind == "Redis kill":
            self.rig.main.kill()
            self.rig.main.start()
        elif kind == "empty restart":
            self.restart_empty()
        elif kind == "slow load":
            self.rig.main.restart_loading()
            until(lambda: "errorstat_LOADING" in self.rig.redis.info("errorstats"))
            self.rig.main.end_load()
        elif kind == "reload":
            self.reload()
        elif kind == "swap":
            self.swap()
        elif kind == "scripts lost":
            self.rig.redis.script_flush()
        elif kind == "leak":
            for child in worker.children():
                (self.rig.folder / f"leak-{child.pid}").touch()
        elif kind == "stalled log":  # For the rest of its life.
            worker.stall_log()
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


@pytest.fixture
def storm(rig, monkeypatch):
    monkeypatch.setattr("jitney.client.jobs.upload._PAGE_ROWS", 128)  # So that jobs span pages.
    storm = Storm(rig, random.Random(int(os.environ.get("STORM_SEED", "1"))))
    yield storm
    storm.maps.close()


def runs_repeated_by_faults(batches):
    """Poison makes its mates run again too, so no input that ever ran beside any is counted."""
    poisoned = [batch for batch in batches if any(text.startswith(POISONS) for text in batch)]
    runs = Counter(text for batch in batches for text in batch if REPEATED not in text)
    return sum(runs[text] - 1 for text in runs.keys() - set().union(*poisoned))


def test_every_accepted_task_and_row_has_exactly_one_correct_result(rig, storm):
    rng, maps, struck, mid_batch, mid_map = storm.rng, storm.maps, Counter(), 0, 0
    while struck.total() < FAULTS:
        for kind in rng.sample(KINDS, len(KINDS))[: FAULTS - struck.total()]:
            until(lambda: storm.mend() or rig.figures().waiting < TASKS // FAULTS, 120)
            storm.send(TASKS // FAULTS)
            victims = until(lambda: storm.at_work() or not rig.figures().waiting, 120)
            mid_batch += victims is not True
            mid_map += bool(maps.running())
            storm.jobs.note_fault(rig.inside())
            storm.chains.note_fault()
            able = [worker for worker in storm.workers if worker not in storm.paused]
            storm.strike(kind, rng.choice(able if victims is True else victims))
            struck[kind] += 1
            rig.inside().assert_consistent()
    assert storm.sent == TASKS
    while not runs_repeated_by_faults(rig.journal()):  # A short storm's faults may all miss.
        storm.send(160)
        victims = until(lambda: storm.at_work() or not rig.figures().waiting, 120)
        for victim in victims if victims is not True else ():
            storm.strike("instance crash", victim)
        until(lambda: storm.mend() or not maps.running(), 120, "every map to end")
    storm.send(160, always_crash=True)  # The last fault may have emptied Redis.
    until(lambda: storm.mend() or not maps.running(), 120, "every map to end")
    storm.chains.finish(storm.mend)
    until(lambda: storm.mend() or (not storm.paused and rig.is_idle()), 120)

    assert faults_in(rig.redis, AUDIT, storm.accepted) == []
    assert all(task.result(60) == storm.accepted[task.id] for task in storm.handles)
    assert maps.faults(rig.admin()) == []
    assert storm.jobs.faults() == []
    assert storm.jobs.faults_met > 0, "no fault met a running job"
    assert storm.chains.faults() == []
    assert storm.chains.faults_met > 0, "no fault met a running chain"
    assert storm.accounts.faults() == []
    assert storm.accounts.cached() == hits_among(storm.handles, storm.jobs.texts)
    rig.assert_drained()
    # A map that cannot reach Redis leaves the results that it has read to expire.
    assert not rig.inside().never_expiring(rig.inside().stored_for_anyone())
    runs_repeated = runs_repeated_by_faults(rig.journal())
    assert runs_repeated > 0, "no fault met a running batch"
    assert rig.figures().cache_hits > 0, "the cache answered nothing"
    assert mid_map > 0, "no fault met a running map"
    assert (storm.swaps > 0, "done" in storm.reloads) == (True, True)
    print(f"\n{TASKS} tasks and rows; {dict(struck)}; {mid_batch} mid-batch; {mid_map} mid-map")
    print(f"{rig.figures().cache_hits} hits since Redis was last emptied")
    print(f"{storm.swaps} swaps; reloads {Counter(storm.reloads)}")
    print(f"{storm.jobs.rows_checked} rows of jobs checked; {storm.jobs.faults_met} faults mid-job")
    print(f"{storm.chains.checked} chains checked; {storm.chains.faults_met} faults mid-chain")
    print(f"{storm.accounts.checked} tasks checked against their tenants' usage")
    poisoned = [text for call in maps.calls for text in call.texts if text.startswith(POISONS)]
    print(f"{runs_repeated} runs repeated; {Counter(text.split(':')[0] for text in poisoned)}")
    rows_forfeited = sum(one in FORFEITS for call in maps.calls for one in call.outcomes)
    print(f"{storm.forfeited} tasks and {rows_forfeited} rows went with Redis's data")

    # The checker is itself checked, on this very stream.
    (lost_at, lost), (_, doubled), (wrong_at, wrong) = rig.redis.xrange(AUDIT, count=3)
    rig.redis.xdel(AUDIT, lost_at, wrong_at)
    rig.redis.xadd(AUDIT, doubled)
    rig.redis.xadd(AUDIT, wrong | {b"output": doubled[b"output"], b"codec": doubled[b"codec"]})
    planted = {"lost": lost, "doubled": doubled, "wrong": wrong}
    assert sorted(faults_in(rig.redis, AUDIT, storm.accepted)) == sorted(
        (kind, fields[b"id"].decode()) for kind, fields in planted.items()
    )

    texts = next(iter(storm.jobs.texts.values()))
    texts[:2] = texts[1::-1]
    assert [text for _, text, _ in storm.jobs.faults()] == texts[:2]

    storm.lane(["never sent"])
    assert [sent - counted for _, sent, counted in storm.accounts.faults()] == [1]

    rig.inside("notices").double_first_task()
    assert [kind for kind, _ in storm.chains.faults()] == ["given twice"]

    # So is the judge of rows: on a loss, a duplicate, a swap, an unexcused TaskNotFound, and the
    # dead letters that are purged.
    short, long = maps.calls[-2:]
    short.outcomes.pop()
    short.outcomes[0] = TaskNotFound
    long.outcomes.append(long.outcomes[-1])
    long.outcomes[:2] = long.outcomes[1::-1]
    planted = {short.texts[0], short.texts[-1], None, *long.texts[:2]}
    assert {text for _, text, _ in maps.faults(rig.admin())} == planted
    for letter in rig.admin().dead_letters():
        rig.admin().dead.delete([letter.head.serial])
    crashing = {text for text in short.texts + long.texts if text.startswith(CRASHES)}
    assert {text for _, text, _ in maps.faults(rig.admin())} > crashing
