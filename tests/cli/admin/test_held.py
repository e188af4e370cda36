"""Chains at later stages and results in outboxes, as the commands and the metrics show them."""

import contextlib
import json

import pytest

from jitney.broker.outboxes import messages
from jitney.broker.outboxes.forwarder import Forwarder
from jitney.config import load_client
from jitney.monitoring.queues import queue_metrics
from support.hand import Hand
from support.terminal import answering


@pytest.fixture
def forward(rig):
    with contextlib.closing(Forwarder(load_client(rig.url))) as forwarder:
        yield forwarder.deliver


@pytest.fixture
def hands(rig):
    """The queue b has room for two tasks, and n for one."""
    sizes = {"a": 100, "b": 2, "n": 1}
    return {name: Hand(rig.url, queue=name, max_queue_size=size) for name, size in sizes.items()}


@pytest.fixture
def chains(rig, hands, forward):
    """Of these five, two wait in b and three in a's outbox. Two of three notices are held too."""
    queue = rig.queue("a")
    chains = queue.submit_many(list("vwxyz"), then=["b"], tenant="t")
    for name in "012":
        queue.submit(name, id=f"told{name}", notify="n", tenant="u")
        hands["a"].serve()
    forward("a")
    return chains


def printed(rig, *args):
    done = rig.cli(*args)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def listed(rig, *args):
    return [json.loads(line) for line in printed(rig, "task", "list", "a", *args).splitlines()]


def test_every_outbox_is_delivered_at_once_after_redis_has_lost_its_scripts(rig, hands, forward):
    rig.queue("a").submit("x", then=["b"])
    rig.queue("a").submit("y", notify="n")
    hands["a"].serve()
    rig.inside("a").forget_scripts()
    forward("a")
    assert rig.figures("a").held == 0


def test_status_counts_held_results(rig, chains):
    assert json.loads(printed(rig, "status", "a", "--json"))["queues"]["a"]["held"] == 5
    headings, row = printed(rig, "status", "a").splitlines()[:2]
    assert dict(zip(headings.split(), row.split(), strict=False))["held"] == "5"


def test_a_gauge_counts_held_results(rig, chains):
    metrics = {one.name: one for one in queue_metrics(["a"], {"a": rig.figures("a")})}
    (sample,) = metrics["jitney_queue_held"].samples
    assert (sample.labels, sample.value) == ({"queue": "a"}, 5)


def test_held_results_are_listed_with_the_queue_that_each_waits_for(rig, chains):
    waiting = rig.queue("a").submit("later")
    expected = [(task.id, "held", "b") for task in chains[2:]]
    expected += [("told1", "held", "n"), ("told2", "held", "n"), (waiting.id, "waiting", None)]
    assert [(one["id"], one["status"], one.get("held_for")) for one in listed(rig)] == expected


def test_a_held_result_is_listed_with_its_output_if_it_has_one(rig, chains):
    rig.queue("a").submit("unwanted", notify="n", tenant="u").cancel()
    rig.queue("a").submit("later", tenant="u")
    found = listed(rig, "--status", "held", "--tenant", "u", "--inputs")
    assert [one.get("output") for one in found] == ["1", "2", None]
    assert set(found[-1]) == {"id", "status", "tenant", "priority", "age_s", "held_for"}


@pytest.mark.parametrize(
    ("tenant", "others"),
    [
        ((), "5 chains at a later stage and 2 held notices"),
        (("--tenant", "t"), "5 chains at a later stage"),
        (("--tenant", "u"), "2 held notices"),
    ],
)
def test_the_question_of_a_purge_counts_chains_and_notices(rig, chains, tenant, others):
    done = answering(rig, b"\n", "queue", "purge", "a", *tenant)
    assert f"in the queue 'a', and also cancel {others}? [y/N]" in done.stdout
    assert rig.figures("a").held == 5


def test_a_purge_counts_the_chains_and_notices_that_it_ends(rig, chains, forward):
    rig.queue("a").submit("later")
    said = printed(rig, "queue", "purge", "a", "--yes")
    assert said == "Cancelled 1 task, 5 chains at a later stage and 2 held notices.\n"
    forward("a")
    assert {task.status() for task in chains} == {"cancelled"}
    assert (rig.figures("a").held, rig.figures("b").waiting) == (0, 0)


def test_a_tenant_that_has_only_held_notices_is_purged(rig, chains):
    said = printed(rig, "queue", "purge", "a", "--tenant", "u", "--yes")
    assert said == "Cancelled 0 tasks and 2 held notices of the tenant 'u'.\n"
    assert {one["held_for"] for one in listed(rig)} == {"b"}


def test_a_purge_of_a_middle_stage_ends_the_chains_that_wait_to_leave_it(rig, hands, forward):
    tasks = rig.queue("a").submit_many(list("xy"), then=["b", "n"])
    for name in "ab":
        hands[name].serve()
        forward(name)
    assert "and also cancel 1 chain at a later stage;" in rig.cli("queue", "purge", "b").stderr
    assert "and 1 chain at a later stage." in printed(rig, "queue", "purge", "b", "--yes")
    forward("b")
    assert [task.status() for task in tasks] == ["waiting", "cancelled"]


def test_a_purge_keeps_the_notice_of_a_job_that_it_cancels(rig, hands, forward):
    job = rig.queue("a").submit_job(list("xy"), notify="n")
    assert printed(rig, "queue", "purge", "a", "--yes") == "Cancelled 2 tasks.\n"
    forward("a")
    assert [(one["id"], one["state"]) for one in hands["n"].serve()] == [(job.id, "cancelled")]


def test_deleting_an_origin_cancels_its_chains_in_other_queues(rig, hands, chains, forward):
    hands["a"].leave()
    others = "5 chains at a later stage and 2 held notices"
    said = answering(rig, b"y\n", "queue", "delete", "a").stdout
    assert said.endswith(
        f"{others}? [y/N]: Deleted the queue 'a', and cancelled 0 tasks, {others}.\n"
    )
    assert hands["b"].serve() == []
    forward("b")
    assert rig.key_names("a") == set()


def test_deleting_a_later_stage_cancels_the_chains_in_it_and_on_their_way(
    rig, hands, chains, forward
):
    hands["b"].leave()
    assert "also cancel 3 chains at a later stage;" in rig.cli("queue", "delete", "b").stderr
    said = printed(rig, "queue", "delete", "b", "--yes")
    assert said == "Deleted the queue 'b', and cancelled 2 tasks and 3 chains at a later stage.\n"
    assert {task.status() for task in chains} == {"cancelled"}
    rig.inside("a").make_deliveries_due()
    forward("a")
    assert rig.key_names("b") == set()


def test_deleting_a_queue_drops_the_notices_that_others_hold_for_it(rig, hands, chains):
    hands["n"].leave()
    said = printed(rig, "queue", "delete", "n", "--yes")
    assert said == "Deleted the queue 'n', and cancelled 1 task and 2 held notices.\n"
    assert {one["held_for"] for one in listed(rig)} == {"b"}


def test_a_queue_is_deleted_though_its_last_notices_find_no_room(rig, hands):
    rig.queue("a").submit_many(list("xyz"), notify="n")
    hands["a"].leave()
    said = printed(rig, "queue", "delete", "a", "--yes")
    assert said == "Deleted the queue 'a', and cancelled 3 tasks and 2 held notices.\n"
    assert [one["status"] for one in hands["n"].serve()] == ["cancelled"]


def test_a_deletion_waits_for_a_cancel_that_a_dead_worker_was_delivering(rig, hands, forward):
    task = rig.queue("a").submit("x", then=["b"])
    hands["a"].serve()
    forward("a")
    assert printed(rig, "queue", "purge", "a", "--yes").endswith("1 chain at a later stage.\n")
    hands["a"].run(
        [messages.take(hands["a"].consumer.keys, lease_s=0.5), hands["a"].consumer.leave()]
    )
    assert (task.status(), rig.figures("b").waiting) == ("cancelled", 1)
    assert printed(rig, "queue", "delete", "a", "--yes").startswith("Deleted")
    assert rig.figures("b").waiting == 0
