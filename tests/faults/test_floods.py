"""Real workers under more work than they can take, and an operator who purges it."""

import re
from collections import Counter

from support.waiting import until

MAXMEMORY = 40 * 2**20
FIRST, SECOND = "a=support.handlers:first", "b=support.handlers:second"


def purge(rig, queue, *flags):
    done = rig.cli("queue", "purge", queue, "--yes", *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


def given_to(rig, stage):
    return [text for batch in rig.journal(stage) for text in batch]


def test_a_job_with_large_outputs_between_its_stages_waits_for_the_slower_one(rig):
    rig.main = rig.server(f"maxmemory {MAXMEMORY}")
    rig.worker("q=support.handlers:Scripted", "b=support.handlers:stamp")
    rig.admin("b").pause(True)
    job = rig.queue().submit_job(["huge:100000"] * 600, then=["b"])
    until(lambda: rig.inside().throttled_tenants() and not rig.figures().running)
    assert rig.queue("other").submit("there is room").status() == "waiting"
    assert len(rig.seen()) * 100_000 < MAXMEMORY / 2

    rig.admin("b").pause(False)
    status = job.wait(120)
    assert (status["state"], status["ok"]) == ("done", 600)


def test_after_a_tenant_is_purged_from_both_queues_none_of_its_chains_runs(rig):
    rig.worker(FIRST, SECOND, max_queue_size=100, max_batch_size=4)
    blocker = rig.queue("b").submit("b=gate:b")
    until(lambda: blocker.status() == "running")
    queue = rig.queue("a")
    flood = queue.submit_many([f"flood{n}" for n in range(90)], tenant="flood", then=["b"])
    job = queue.submit_job([f"row{n}" for n in range(300)], tenant="flood", then=["b"])
    other = queue.submit("other", tenant="other", then=["b"])
    until(lambda: rig.figures("b").waiting == 100 and rig.is_idle("a"))
    purge(rig, "b", "--tenant", "flood")
    purge(rig, "a", "--tenant", "flood")
    until(lambda: rig.figures("b").waiting == 1 and not rig.figures("a").held)
    rig.await_recalls("b")
    rig.open("b")

    assert other.result(60) == "other a b"
    assert ({task.status() for task in flood}, job.status()["ok"]) == ({"cancelled"}, 0)
    assert given_to(rig, "b") == ["b=gate:b", "other a"]
    for name in "ab":
        until(lambda name=name: not rig.figures(name).held)
        rig.assert_drained(name)


def test_a_task_that_is_purged_from_a_busy_queue_never_ran(rig):
    rig.worker(instances="cpu,cpu", max_batch_size=4, option="batch_s=0.002")
    texts = [f"t{number}" for number in range(20_000)]
    tasks = rig.queue().submit_many(texts)
    tasks[0].result(60)
    said = purge(rig, "q")
    rig.assert_drained()
    statuses = dict(zip(texts, (task.status() for task in tasks), strict=True))
    assert Counter(rig.seen()) == Counter(text for text in texts if statuses[text] == "ok")
    cancelled = Counter(statuses.values())["cancelled"]
    assert int(re.search(r"\d+", said)[0]) >= cancelled > 0
