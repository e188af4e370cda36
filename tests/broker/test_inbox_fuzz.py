"""Arbitrary entries, sent with a plain XADD through the real admission script."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from support.hand import Hand

SECRET = b"hunter2"
NAMES = b"id reply_to codec priority tenant size batch_key instance ttl delay stream streaming"
WORDS = b"0 1 -1 -0 .5 1e9 1e-400 1e999 nan inf 0x1 32 33 null None true JSON msgpack high {} {py}x"
VALUES = st.one_of(
    st.sampled_from([*WORDS.split(), b"", b"a b", b"\n", b"\0", b'"\\', b"\xed\xa0\x80"]),
    st.binary(max_size=8),
    st.builds(
        bytes.__mul__,
        st.sampled_from([b"9", b"0", b"\xff", b"\0", "é".encode()]),
        st.sampled_from([20, 200, 201, 512, 1024, 1025, 100_000]),
    ),
)
FIELDS = st.lists(st.tuples(st.sampled_from(NAMES.split()), VALUES), max_size=3)
STRAYS = st.sampled_from([0, 0, 0, 1]).flatmap(
    lambda count: st.lists(st.tuples(st.just(b"input") | VALUES, VALUES), max_size=count)
)
INPUTS = st.sampled_from([[(b"input", SECRET)]] * 8 + [[(b"input", SECRET * 1000)], [(b"id", b"")]])


def test_each_entry_is_served_or_delayed_or_briefly_refused(rig, inside):
    numbers = itertools.count()

    @settings(max_examples=80)
    @given(st.lists(st.tuples(INPUTS, FIELDS, STRAYS), min_size=1, max_size=5))
    def check(entries):
        rig.redis.flushall()
        hand = Hand(rig.url, max_input_bytes=1000)
        for parts in entries:
            flat = [word for part in parts for pair in part for word in pair]
            # The same id twice is one task, which is another test's matter.
            if b"id" in flat[::2] and len(flat[at := 2 * flat[::2].index(b"id") + 1]) < 1000:
                flat[at] += b"-%d" % next(numbers)
            elif b"id" in flat[::2]:
                flat[at] = b"%06d" % next(numbers) + flat[at][6:]
            rig.redis.execute_command("XADD", "jitney:{q}:tasks", "*", *flat)
        hand.admit_inbox()
        while tasks := hand.pull(idle=True):
            hand.finish(tasks, b"1")
        keys = rig.redis.keys("jitney:{q}:results*")
        results = [fields for key in keys for _, fields in rig.redis.xrange(key)]
        left, unended = rig.counts(), inside.delayed_tasks()
        assert len(results) + unended == len(entries)
        assert left.waiting + left.running <= unended
        for result in results:
            assert SECRET not in b"".join(result.values())
            assert sum(map(len, result.values())) < 1400
            assert len(result.get(b"error", b"")) < 250
        hand.connection.close()

    check()
