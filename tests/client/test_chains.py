"""Chains and notices through real workers."""

import json
import os

import pytest

from jitney import TaskCancelled, TaskFailed
from support.rig import Rig
from support.waiting import until

STAGES = "a=support.handlers:first", "b=support.handlers:second", "c=support.handlers:third"
NOTICES = "n=support.handlers:keep"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("JITNEY_")]:
            patch.delenv(name)
        rig = Rig(tmp_path_factory.mktemp("chains"))
        rig.worker(*STAGES, NOTICES, max_queue_size=50)
        yield rig
        for queue in "abcn":
            rig.assert_drained(queue)
        rig.close()


def seen(rig, stage):
    return [text for batch in rig.journal(stage) for text in batch]


def notice_of(rig, its_id):
    (notice,) = until(lambda: [one for one in rig.journal("notices") if one["id"] == its_id])
    return notice


def test_a_task_goes_through_its_stages_and_its_end_is_told(shared):
    task = shared.queue("a").submit("x", then=("b", "c"), notify="n")
    assert (task.result(60), task.details["queue"]) == ("x a b c", "c")
    told = {"queue": "a", "id": task.id, "status": "ok", "output": "x a b c"}
    assert notice_of(shared, task.id) == told


@pytest.mark.parametrize("stage", "ab")
def test_a_failure_ends_the_chain_and_names_its_stage(shared, stage):
    task = shared.queue("a").submit(f"{stage}=raise", then=["b", "c"], notify="n")
    with pytest.raises(TaskFailed, match="cannot serve"):
        task.result(60)
    assert (task.details["queue"], notice_of(shared, task.id)["code"]) == (stage, "handler_error")
    assert not [text for text in seen(shared, "c") if "raise" in text]


def test_status_and_cancel_follow_the_task(shared):
    queue = shared.queue("a")
    running = queue.submit("b=gate:follow", then=["b", "c"])
    until(lambda: "b=gate:follow a" in seen(shared, "b") and running.status() == "running")
    waiting = queue.submit("unwanted", then=["b"])
    until(lambda: shared.figures("b").deferred)
    shown = json.loads(shared.cli("task", "show", "a", waiting.id).stdout)
    assert (shown["status"], shown["stage"]["queue"]) == ("waiting", "b")
    assert (waiting.cancel(), running.cancel()) == (True, True)
    shared.await_recalls("b")
    shared.open("follow")
    with pytest.raises(TaskCancelled):
        running.result(60)
    assert queue.submit("after", then=["b", "c"]).result(60) == "after a b c"
    assert "unwanted a" not in seen(shared, "b")
    assert "b=gate:follow a b" not in seen(shared, "c")


def test_map_and_jobs_go_through_queues_far_smaller_than_they_are(shared):
    queue, texts = shared.queue("a"), [f"row{number}" for number in range(300)]
    assert list(queue.map(texts, then=["b", "c"])) == [f"{text} a b c" for text in texts]
    job = queue.submit_job(texts, then=["c", "b"], notify="n")
    assert list(job.results()) == [f"{text} a c b" for text in texts]
    assert notice_of(shared, job.id) == job.wait(60) | {"queue": "a"}
    assert len([text for text in seen(shared, "c") if text.startswith("row")]) == 600


def test_the_commands_take_then_and_notify(shared):
    route = "--then", "b", "--then", "c"
    done = shared.cli("submit", "a", '"x"', *route, "--notify", "n", "--id", "cli")
    assert (done.stdout, notice_of(shared, "cli")["status"]) == ('"x a b c"\n', "ok")
    assert "y a b c" in shared.cli("map", "a", *route, stdin="y\n").stdout
    job_id = shared.cli("job", "submit", "a", *route, "--notify", "n", stdin="z\n").stdout.strip()
    assert notice_of(shared, job_id)["state"] == "done"
    assert list(shared.queue("a").job(job_id).results()) == ["z a b c"]


def test_chains_and_a_job_end_after_the_first_stages_last_worker_is_killed(rig):
    first, queue = rig.worker(STAGES[0], lease_s=1), rig.queue("a")
    rig.worker(STAGES[1], NOTICES, max_queue_size=2)
    rig.admin("b").pause(True)
    rig.queue("a").submit("warm", notify="n").result(60)
    tasks = queue.submit_many(list("uvw"), then=["b"], notify="n")
    job = queue.submit_job(list("xyz"), then=["b"], notify="n")
    until(lambda: rig.figures("b").waiting == 2 and rig.is_idle("a"))
    first.kill()
    rig.admin("b").pause(False)
    assert [notice_of(rig, task.id)["output"] for task in tasks] == ["u a b", "v a b", "w a b"]
    assert (notice_of(rig, job.id)["ok"], len(seen(rig, "b"))) == (3, 6)
