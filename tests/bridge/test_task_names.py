"""A handler never runs a Celery task that it does not stand for, and no such task is lost."""

import json
import re
from contextlib import closing

import pytest
from celery.exceptions import TaskRevokedError

from jitney import TaskRejected
from jitney.bridge.lists.shared_lists import SharedLists
from jitney.broker.celery.lists import Lists
from jitney.broker.redis.connection import Connection
from support.celery_rig import message, own_rig
from support.waiting import until

rig = own_rig
ON_DEFAULT = "celery=support.handlers:Scripted"


def names_in(rig, queue):
    """Oldest first."""
    return [json.loads(one)["headers"]["task"] for one in rig.redis.lrange(queue, 0, -1)][::-1]


def test_a_stray_task_fails_and_is_kept_whole_as_a_dead_letter(rig):
    tasks = rig.shop({"shout": "q"}).tasks
    worker = rig.bridged(celery_app="shop")
    stray = tasks["send_mail"].apply_async(["a"], queue="q")
    with pytest.raises(TaskRejected, match="stands for shout, not for 'send_mail'"):
        stray.get(60)
    assert tasks["shout"].delay("b").get(60) == "B"
    assert rig.seen() == ["b"]
    assert [one["input"]["headers"]["id"] for one in rig.dead_letters()] == [stray.id]
    assert [one["task"] for one in worker.events("celery_task_refused")] == ["send_mail"]


@pytest.mark.parametrize(
    "settings", [{}, {"celery_app": "shop"}, {"celery_tasks": "shout"}], ids=["", "app", "named"]
)
def test_chunks_and_maps_of_the_handlers_task_are_refused_with_the_fix(rig, settings):
    shout = rig.shop({"shout": "q"}).tasks["shout"]
    rig.bridged(**settings)
    for loop in (shout.map(["a"]), shout.starmap([("a",)]), shout.chunks([("a",), ("b",)], 1)):
        with pytest.raises(TaskRejected, match=r"send group\("):
            loop.apply_async(queue="q").get(timeout=60)
    assert not rig.seen()


def test_each_of_celerys_own_tasks_is_refused(rig):
    app = rig.producer()
    rig.bridged()
    for name in [name for name in app.tasks if name.startswith("celery.")]:
        with pytest.raises(TaskRejected, match=name):
            app.send_task(name, ["a"], queue="q").get(60)
    assert not rig.seen()


def test_the_default_queue_needs_celery_tasks_even_without_an_app(rig):
    worker = rig.bridged(ON_DEFAULT, wait=False)
    assert worker.process.wait(60) == 1
    assert re.search("default queue.*celery_tasks", worker.output)


def test_the_dead_letter_of_a_stray_task_cannot_be_retried_on_the_handler(rig):
    stray = rig.shop({"shout": "q"}).tasks["send_mail"].apply_async(["a"], queue="q")
    rig.bridged(celery_app="shop")
    until(stray.ready)
    assert rig.cli("dead", "retry", "q").returncode == 1
    assert len(rig.dead_letters()) == 1


def test_with_no_app_a_second_task_of_a_shared_queue_waits_for_celerys_workers(rig):
    tasks = rig.shop(task_default_queue="q").tasks
    first, mail, last = (tasks[name].delay("a") for name in ("shout", "send_mail", "shout"))
    worker = rig.bridged()
    assert (first.get(60), last.get(60), tasks["shout"].delay("b").get(60)) == ("A", "A", "B")
    (left,) = worker.events("celery_task_left")
    assert left["task"] == "send_mail"
    assert "first task was shout" in left["reason"]
    rig.stock_worker("shop", "q")
    assert mail.get(60) == "sent to a"


def test_a_later_worker_does_not_take_a_waiting_stray_task_for_the_first(rig):
    tasks, worker = rig.shop(task_default_queue="q").tasks, rig.bridged()
    assert tasks["shout"].delay("a").get(60) == "A"
    worker.process.terminate()
    worker.process.wait(60)
    tasks["send_mail"].delay("b")
    rig.bridged()
    assert tasks["shout"].delay("c").get(60) == "C"
    assert (rig.seen(), names_in(rig, "q")) == (["a", "c"], ["send_mail"])


def test_a_task_that_the_app_defines_waits_even_if_it_is_sent_by_name(rig):
    app = rig.shop()
    sent = [app.send_task(name, ["a"], queue="q") for name in ("shout", "send_mail", "shout")]
    rig.bridged(celery_app="shop")
    assert sent[-1].get(60) == "A"
    until(lambda: names_in(rig, "q") == ["send_mail"])


def test_celery_tasks_outranks_the_first_task(rig):
    tasks, worker = rig.shop(task_default_queue="q").tasks, rig.bridged()
    rig.producer().send_task("any.name", ["a"], queue="q").get(60)
    waiting = tasks["shout"].delay("b")
    until(lambda: worker.events("celery_task_left"))
    rig.bridged(celery_tasks="shout")
    assert waiting.get(60) == "B"


def test_a_second_name_that_no_app_is_known_to_define_runs_with_a_warning(rig):
    app, worker = rig.producer(), rig.bridged()
    for name in ("shout", "any.name"):
        app.send_task(name, ["a"], queue="q").get(60)
    (warning,) = until(lambda: worker.events("celery_queue_shared"))
    assert (warning["task"], warning["also"]) == ("any.name", "shout")


def test_on_a_shared_queue_other_tasks_wait_for_celerys_workers(rig):
    tasks = rig.shop().tasks
    shout, mail = tasks["shout"], tasks["send_mail"]
    others = [mail.delay("a"), mail.starmap([("b",)]).delay()]
    worker = rig.bridged(ON_DEFAULT, celery_app="shop", celery_tasks="sh*")
    assert shout.delay("c").get(60) == "C"
    assert names_in(rig, "celery") == ["send_mail", "celery.starmap"]
    assert [one["task"] for one in worker.events("celery_task_left")] == ["send_mail"]
    rig.stock_worker("shop", "celery")
    assert [result.get(60) for result in others] == ["sent to a", ["sent to b"]]
    assert rig.seen() == ["c"]


def test_a_long_backlog_of_other_tasks_keeps_its_order_and_holds_up_nothing(rig):
    names = ["shout" if number % 7 == 0 else f"other {number % 3}" for number in range(700)]
    bulk = [message([[str(n)], {}, {}], id=str(n), task=name) for n, name in enumerate(names)]
    rig.redis.lpush("q", *bulk)
    rig.bridged(celery_tasks="shout", max_queue_size=8)
    until(lambda: len(rig.seen()) == 100)
    assert rig.seen() == [str(number) for number in range(0, 700, 7)]
    others = [one.encode() for one, name in zip(bulk, names, strict=True) if name != "shout"]
    assert rig.redis.lrange("q", 0, -1)[::-1] == others


def test_no_message_is_passed_over_when_celerys_workers_shorten_the_list(rig):
    with closing(Connection(rig.url)) as connection:
        shared = SharedLists(Lists("q"), connection, lambda taken: taken.message == b"ours")
        rig.redis.lpush("q", "a", "b", "c")
        assert shared.take("mover", 60, 10) == []
        rig.redis.rpop("q", 2)
        rig.redis.lpush("q", "ours", "d", "e")
        assert [one.message for one in shared.take("mover", 60, 10)] == [b"ours"]


def test_a_purge_spares_the_other_tasks_of_a_shared_queue(rig):
    app = rig.producer()
    rig.admin().pause(True)
    rig.bridged(celery_tasks="shout", max_queue_size=1)
    names = "shout", "send_mail", "shout"
    *_, in_list = [app.send_task(name, ["a"], queue="q") for name in names]
    until(lambda: rig.admitted() and rig.inside().knows_celery_lists())
    assert rig.cli("queue", "purge", "q", "--yes").stdout == "Cancelled 2 tasks.\n"
    with pytest.raises(TaskRevokedError):
        in_list.get(60)
    assert names_in(rig, "q") == ["send_mail"]
