"""An operator's commands reach the messages that still lie in Celery's lists."""

import json
from contextlib import closing

import pytest
from celery.exceptions import TaskRevokedError

from jitney.broker.celery.lists import Lists
from jitney.broker.redis.connection import Connection
from support.celery_rig import message, own_rig, send
from support.waiting import until

rig = own_rig


def test_a_flood_that_a_full_queue_has_left_in_celerys_lists_is_listed_and_purged(rig):
    rig.admin().pause(True)
    rig.bridged(max_queue_size=8, max_tenant_share=0.5)
    app, loud = rig.producer(), {"headers": {"jitney_tenant": "loud"}}
    flood = [send(app, "flood", **loud)]
    until(lambda: rig.admitted())
    bulk = [message([["flood"], {}, {}], id=f"f{n}", jitney_tenant="loud") for n in range(250)]
    rig.redis.lpush("q", *bulk)
    good = [send(app, text) for text in "abcdefgh"]
    flood += [send(app, "flood", **loud), send(app, "flood", priority=9, **loud)]
    rig.redis.lpush("q", "not a message")

    done = rig.cli("task", "list", "q", "--tenant", "", "--inputs")
    *known, malformed = map(json.loads, done.stdout.splitlines())
    assert [(one["id"], one["input"]) for one in known] == [
        (result.id, text) for result, text in zip(good, "abcdefgh", strict=True)
    ]
    assert "input_base64" in malformed
    done = rig.cli("queue", "purge", "q", "--tenant", "loud", "--yes")
    assert (done.stdout, done.stderr) == ("Cancelled 253 tasks of the tenant 'loud'.\n", "")
    assert rig.cli("task", "cancel", "q", good[-1].id).returncode == 0
    for result in (*flood, good.pop()):
        with pytest.raises(TaskRevokedError):
            result.get(60)

    rig.admin().pause(False)
    assert [result.get(60) for result in good] == list("ABCDEFG")
    assert rig.seen() == list("abcdefg")
    rig.assert_delivered()


def test_messages_that_are_set_aside_keep_their_places_in_a_list(rig):
    messages, lists = [b"m%d" % number for number in range(9)], Lists("q")
    rig.redis.lpush("q", *messages)
    with closing(Connection(rig.url)) as connection:
        assert len(connection.call(lists.take("mover", 60, 4))) == 4
        for skip in range(11):
            page = connection.call(lists.peek(0, skip, 3))
            assert [one.message for one in page] == messages[skip : skip + 3]
        assert connection.call(lists.peek(1, 0, 3)) == []
