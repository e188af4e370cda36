"""A handler never runs a Celery task that it does not stand for, and no such task is lost."""

import json
import re
from contextlib import closing

import pytest
from celery.exceptions import TaskRevokedError

from jitney import TaskRejected
from jitney.bridge.shared_lists import SharedLists
from jitney.broker.celery.lists import Lists
from jitney.broker.redis.link import Link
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


def test_a_second_name_is_warned_of_where_nothing_says_whose_the_queue_is(rig):
    app, worker = rig.producer(), rig.bridged()
    for name in ("shout", "send_mail"):
        app.send_task(name, ["a"], queue="q").get(60)
    (warning,) = until(lambda: worker.events("celery_queue_shared"))
    assert (warning["task"], warning["also"]) == ("send_mail", "shout")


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
    with closing(Link(rig.url)) as link:
        shared = SharedLists(Lists("q"), link, lambda taken: taken.message == b"ours")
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
    until(lambda: rig.requests() and rig.redis.hexists("jitney:{q}:state", "celery_backlog"))
    assert rig.cli("queue", "purge", "q", "--yes").stdout == "Cancelled 2 tasks.\n"
    with pytest.raises(TaskRevokedError):
        in_list.get(60)
    assert names_in(rig, "q") == ["send_mail"]
