"""Taking pages of messages out of Celery's lists."""

from contextlib import closing

import pytest

from jitney.broker.celery.lists import Lists, Taken, has_room
from jitney.broker.redis.connection import Connection


def test_a_page_takes_the_oldest_of_each_list_in_turn_and_leaves_the_rest(rig):
    lists = Lists("q")
    first, second, *_ = lists.keys
    rig.redis.lpush(first, "a", "b")
    rig.redis.lpush(second, "c", "d", "e")
    with closing(Connection(rig.url)) as connection:

        def take():
            return connection.call(lists.take("mover", 60, 4))

        assert take() == take() == [(0, b"a"), (0, b"b"), (1, b"c"), (1, b"d")]
        connection.call(lists.release("mover", []))
        assert take() == [(1, b"e")]


@pytest.mark.parametrize(
    ("count", "size", "most", "expected"),
    [(2, 10, 1000, True), (2, 10, 2, False), (100, 10, 1000, False), (2, 2**17, 1000, False)],
)
def test_a_page_that_met_any_bound_has_no_room(count, size, most, expected):
    assert has_room([Taken(0, bytes(size))] * count, most) is expected
