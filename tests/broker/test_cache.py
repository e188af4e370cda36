"""Equal inputs are computed once, with workers that are driven by hand."""

import random
import time
from collections import Counter

import pytest

from jitney.base.records import Ending, Failure, ModelState, Run
from jitney.base.values import codec
from jitney.broker import estimates
from jitney.broker.admin.usage import Usage
from jitney.broker.consumer import steps
from support.hand import Hand, inputs
from support.hand_clients import HandProducer
from support.usage import usage_of
from support.waiting import until

FAILURE = Failure("error", "handler_error", "no")
MIB = 2**20


class CachingHand(Hand):
    """Its results say which model made them. By default, an output is its input twice."""

    def __init__(self, url, model="m", cache_ttl_s=1000, **settings):
        super().__init__(url, cache_ttl_s=cache_ttl_s, **settings)
        self.runs = []
        self.load(model)

    def load(self, model):
        self.model = model
        self.connection.call(self.consumer.state_model(ModelState(identity=model)))

    def finish(self, tasks, output=None, model=None, **more):
        model = model or self.model
        run = Run("w/0", 0, 0, len(tasks), model, self.settings.refuses_mixed_versions, model)
        self.runs += inputs(tasks)
        outputs = [codec.encode(output or 2 * value) for value in inputs(tasks)]
        endings = [Ending(*pair, run, **more) for pair in zip(tasks, outputs, strict=True)]
        self.report(steps.finish(endings))

    def drain(self, room=1000, **more):
        self.upkeep()
        while tasks := self.pull(room):
            self.finish(tasks, **more)
            self.upkeep()


@pytest.fixture
def hand(rig):
    yield CachingHand(rig.url, instances=["w/0"])
    rig.inside().assert_consistent()


def fields(producer, task_id):
    return producer.look_up_once([task_id])[0][0]


def is_hit(producer, value, **options):
    """Whether a task is answered as it is admitted. If not, it is cancelled."""
    ids = producer.send([value], **options)
    return producer.cancel(ids) == ["ended"]


# Hits


def test_a_result_answers_an_equal_input_as_it_is_admitted(hand, producer):
    producer.send(["a", "b"])
    hand.drain()
    ids = producer.send(["b", "c", "a", "a"])
    assert producer.outcomes(ids) == ["bb", "waiting", "aa", "aa"]
    assert inputs(hand.pull()) == ["c"]


def test_a_hit_tells_what_made_its_output_and_that_nothing_ran(hand, producer):
    producer.send(["a"])
    hand.drain(usage={"truncated": 1})
    assert fields(producer, *producer.send(["a"])) == {
        **{"status": "ok", "codec": "msgpack", "cached": "true", "model_version": "m"},
        **{"attempts": "0", "run_ms": "0", "batch_size": "0", "queued_ms": "0"},
        "usage": '{"truncated":1}',
    }


@pytest.mark.parametrize(
    "options",
    [{"tenant": "b"}, {"batch_key": "k"}, {"size": 2}, {"instance": "w/0"}, {"stream": True}],
    ids=str,
)
def test_a_task_that_might_get_another_output_neither_shares_nor_hits(hand, producer, options):
    producer.send(["a"])
    producer.send(["a"], **options)
    tasks = hand.pull(pinned={"w/0": 32})
    assert len(tasks) == 2
    hand.finish([min(tasks, key=lambda task: task.ticket)])
    assert not is_hit(producer, "a", **options)


@pytest.mark.parametrize("options", [{"instance": "w/0"}, {"stream": True}], ids=str)
def test_pinned_and_streaming_tasks_leave_nothing_in_the_cache(hand, producer, inside, options):
    producer.send(["a", "a"], **options)
    hand.finish(hand.pull(pinned={"w/0": 32}))
    assert (hand.runs, inside.stored_for_the_cache()) == (["a", "a"], set())


def test_the_same_bytes_in_another_codec_are_another_input(rig, hand, producer):
    producer.send([ord("1")])  # In msgpack, this is the byte that is 1 in JSON.
    hand.drain()
    rig.xadd(input="1")
    hand.admit_inbox()
    assert inputs(hand.pull()) == [1]


def test_a_tenants_name_cannot_run_into_the_rest_of_the_key(hand, producer):
    producer.send(["a"], tenant="ab", batch_key="c")
    hand.drain()
    assert not is_hit(producer, "a", tenant="a", batch_key="bc")


def test_priority_ttl_and_trace_context_make_no_difference(hand, producer):
    producer.send(["a"])
    hand.drain()
    trace = f"00-{'1' * 32}-{'2' * 16}-01"
    assert is_hit(producer, "a", priority="low", ttl=5, traceparent=trace)


def test_a_result_answers_no_longer_than_cache_ttl_s_and_then_leaves_nothing(rig, producer, inside):
    hand = CachingHand(rig.url, cache_ttl_s=0.3)
    began = time.monotonic()
    producer.send(["a"])
    hand.drain()
    until(lambda: not is_hit(producer, "a"))
    assert time.monotonic() - began >= 0.3
    until(lambda: hand.upkeep() or not inside.stored_for_the_cache())
    assert rig.figures().cache_bytes == 0


def test_a_shorter_cache_ttl_s_holds_for_what_is_cached_already(rig, hand, producer):
    producer.send(["a"])
    hand.drain()
    CachingHand(rig.url, name="new", cache_ttl_s=0.001)
    until(lambda: not is_hit(producer, "a"))


def test_a_result_that_is_not_to_be_kept_answers_only_those_that_waited(hand, producer):
    producer.send(["a"], result_ttl=0)
    ids = producer.send(["a"] * 3000)
    hand.drain()
    assert (hand.runs, set(producer.outcomes(ids))) == (["a"], {"aa"})
    assert not is_hit(producer, "a")


def test_a_result_that_is_not_to_be_kept_is_not_stored(hand, producer, inside):
    producer.send(["a"], result_ttl=0)
    hand.drain()
    assert not inside.stored_for_the_cache()


def test_a_jobs_result_ttl_holds_for_its_rows_too(rig, hand, inside):
    rig.queue().submit_job(["a"], result_ttl=0)
    hand.drain()
    assert (hand.runs, inside.stored_for_the_cache()) == (["a"], set())


def test_freeing_a_result_takes_nothing_from_the_cache(hand, producer):
    ids = producer.send(["a"])
    hand.drain()
    producer.free(ids)
    assert is_hit(producer, "a")


def test_an_entry_that_is_sent_again_is_answered_once(rig, hand, producer):
    producer.send(["a"])
    hand.drain()
    admission = producer.prepare(["a", "b", "b"])
    producer.admit([admission, admission])
    hand.drain()
    assert (len(producer.answered()), rig.figures().cache_hits) == (4, 2)


def test_hits_take_no_tokens_and_pass_a_pause(rig, producer):
    hand = CachingHand(rig.url, rate_limit=1)
    producer.send(["a"])
    hand.finish(hand.pull_under_rate_limits().tasks)
    rig.admin().pause(True)
    assert producer.outcomes(producer.send(["a"] * 50)) == ["aa"] * 50


def test_a_queue_with_no_cache_stores_nothing_for_one(rig, producer, inside):
    hand = CachingHand(rig.url, cache_ttl_s=None)
    producer.send(["a", "a"])
    hand.drain()
    assert (hand.runs, inside.stored_for_the_cache()) == (["a", "a"], set())


def test_webhook_bypasses_the_cache(rig, producer):
    hand = CachingHand(rig.url, handler="webhook")
    producer.send(["a", "a"])
    hand.drain()
    assert not is_hit(producer, "a")
    assert hand.runs == ["a", "a"]


@pytest.mark.parametrize(("length", "output"), [(2 * MIB, "x"), (1, "x" * 2 * MIB)], ids="io")
def test_tasks_with_a_payload_over_2_mib_run_on_their_own(hand, producer, length, output):
    ids = producer.send_apart(["a" * length] * 3)
    hand.drain(output=output)
    assert (len(hand.runs), producer.outcomes(ids)) == (3, [output] * 3)


# Sharing a run


def test_equal_tasks_in_flight_share_one_run(hand, producer):
    ids = producer.send("abab")
    tasks = hand.pull()
    hand.start(tasks)
    ids += producer.send("ba", priority="low")
    assert hand.pull() == []
    hand.finish(tasks)
    assert producer.outcomes(ids) == ["aa", "bb", "aa", "bb", "bb", "aa"]
    assert [fields(producer, one).get("cached") for one in ids] == [None] * 2 + ["true"] * 4


def test_tasks_that_share_are_counted_listed_and_limited_as_waiting(rig, producer, operator):
    CachingHand(rig.url, max_queue_size=3)
    ids = producer.send("aaa")
    assert (rig.figures().waiting, rig.figures().sharing) == (3, 2)
    assert [(one.id, one.status) for one in operator.oldest_first()] == [
        (one, "waiting") for one in ids
    ]
    assert [error.code for error in producer.refusals(producer.prepare("a")).values()] == [
        "queue_full"
    ]


def test_a_task_that_shares_has_the_estimate_of_the_one_that_it_waits_for(hand, producer):
    first = producer.send("abcde")[2]
    (equal,) = producer.send("c")
    assert producer.ahead_of(equal) == producer.ahead_of(first) == 2
    hand.start(hand.pull(3))
    assert producer.call(estimates.ask(producer.keys, equal)) is None


def test_tasks_that_share_need_no_instance(hand, producer):
    producer.send("aaa")
    hand.start(hand.pull())
    assert not hand.has_backlog()


@pytest.mark.parametrize("is_running", [False, True])
def test_the_next_task_takes_the_place_of_one_that_is_cancelled(hand, producer, is_running):
    ids = producer.send("aaa")
    producer.send("b")
    hand.start(hand.pull(1) if is_running else [])
    producer.cancel(ids[:1])
    assert [task.id for task in hand.pull(1)] == [ids[1]]


def test_the_others_get_their_result_if_the_first_expires(hand, producer, inside):
    ids = producer.send("a", ttl=1000) + producer.send("aa")
    inside.pass_deadline(ids[0])
    hand.drain()
    assert (producer.outcomes(ids), hand.runs) == (["expired", "aa", "aa"], ["a"])


def test_each_of_the_others_runs_if_the_first_fails(hand, producer):
    ids = producer.send("aaa")
    hand.end([(*hand.pull(), FAILURE)])
    second, third = hand.pull()
    hand.end([(second, FAILURE)])
    hand.finish([third])
    assert producer.outcomes(ids) == ["error", "error", "aa"]
    assert is_hit(producer, "a")


def test_a_sampled_output_answers_nobody_and_later_tasks_do_not_wait(hand, producer):
    producer.send("aaa")
    hand.finish(hand.pull(), is_sampled=True)
    producer.send("aa")
    assert len(hand.pull()) == 4


def test_the_others_wait_on_while_a_dead_workers_task_runs_again(rig, hand, producer, inside):
    dead, ids = CachingHand(rig.url, name="dead"), producer.send("aaa")
    dead.start(dead.pull())
    inside.expire_leases(dead)
    inside.end_grace_period()
    hand.drain()
    assert (producer.outcomes(ids), hand.runs) == (["aa"] * 3, ["a"])


def test_a_task_that_shares_can_be_cancelled_or_expire_alone(hand, producer, inside):
    ids = producer.send("aaa") + producer.send("a", ttl=1000)
    producer.cancel(ids[1:2])
    inside.pass_deadline(ids[3])
    hand.drain()
    assert producer.outcomes(ids) == ["aa", "cancelled", "aa", "expired"]


def test_a_purge_cancels_those_that_share_too(rig, hand, producer, operator, inside):
    ids = producer.send("ab" * 700)
    operator.purge()
    hand.upkeep()
    assert set(producer.outcomes(ids)) == {"cancelled"}
    assert not inside.stored_for_the_cache()


def test_no_task_waits_behind_a_less_urgent_one(hand, producer):
    low = producer.send("aa", priority="low")
    high = producer.send("aa", priority="high")
    tasks = hand.pull(1)
    assert [task.id for task in tasks] == high[:1]
    hand.finish(tasks)
    assert producer.outcomes(high + low) == ["aa", "aa", "waiting", "aa"]


def test_the_most_urgent_task_takes_the_place_of_the_first(hand, producer):
    first = producer.send("a", priority="high")
    producer.send("a", priority="low")
    normal = producer.send("a")
    producer.cancel(first)
    assert [task.id for task in hand.pull()] == normal


def test_no_task_waits_behind_a_delayed_one(hand, producer):
    producer.send("a", delay=1000)
    prompt = producer.send("a")
    assert [task.id for task in hand.pull()] == prompt


def test_no_task_waits_behind_one_that_is_to_be_tried_later(hand, producer):
    ids = producer.send("aaa")
    hand.retry_later(hand.pull(), 1000)
    hand.drain()
    assert (producer.outcomes(ids), hand.runs) == (["delayed", "aa", "aa"], ["a"])


def test_a_delayed_task_is_answered_when_it_falls_due_and_no_sooner(hand, producer):
    producer.send("a")
    hand.drain()
    ids = producer.send("a", delay=1000) + producer.send("a", delay=0.01)
    until(lambda: hand.upkeep() or producer.outcomes(ids) == ["delayed", "aa"])


def test_no_task_waits_behind_one_that_may_be_held_back(hand, producer):
    producer.send("aa", notify="n")
    producer.send("a")
    assert len(hand.pull()) == 2


def test_no_task_waits_behind_one_that_redis_has_lost(rig, producer, inside):
    hand = CachingHand(rig.url)
    producer.send("a")
    inside.lose_records()
    ids = producer.send("a")
    hand.drain()
    assert producer.outcomes(ids) == ["aa"]


def test_those_that_share_still_end_once_the_cache_is_turned_off(rig, hand, producer):
    ids = producer.send("aaa")
    CachingHand(rig.url, name="new", cache_ttl_s=None).drain()
    assert producer.outcomes(ids) == ["aa"] * 3


def test_very_many_waiting_tasks_are_answered_a_page_at_a_time(rig, hand, producer):
    ids = producer.send(["a"] * 10_000)
    hand.finish(hand.pull())
    assert 0 < rig.figures().cache_hits < 2000
    hand.upkeep()
    assert (set(producer.outcomes(ids)), hand.runs) == ({"aa"}, ["a"])


def test_one_script_copies_few_large_outputs(rig, hand, producer):
    producer.send("a")
    hand.drain(output="x" * MIB)
    ids = producer.send("a" * 10)
    assert rig.figures().cache_hits == 1
    hand.upkeep()
    assert (producer.outcomes(ids), hand.runs) == (["x" * MIB] * 10, ["a"])


def test_a_cancel_costs_the_same_however_many_wait(hand, producer, inside):
    ids = producer.send(["a"] * 5000)
    with inside.measure_work() as work:
        producer.cancel(ids[:1])
    assert work.commands < 200


# Models


def test_a_result_answers_while_some_live_worker_has_its_model(rig, hand, producer, inside):
    producer.send("a")
    hand.drain()
    CachingHand(rig.url, name="other", model="n")
    assert is_hit(producer, "a")
    inside.expire_leases(hand)
    assert not is_hit(producer, "a")
    CachingHand(rig.url, name="third", model="m")
    assert is_hit(producer, "a")


def test_a_result_that_was_begun_on_an_earlier_model_answers_nobody(hand, producer):
    ids = producer.send("aa")
    tasks = hand.pull()
    hand.load("n")
    hand.finish(tasks, "old", model="m")
    hand.drain(output="new")
    assert producer.outcomes(ids + producer.send("a")) == ["old", "new", "new"]


def test_a_hit_states_its_version_for_its_own_stage_of_a_chain(rig, producer, forward):
    hand = CachingHand(rig.url, mixed_versions="refuse")
    last = Hand(rig.url, queue="last")
    producer.send("a")
    hand.drain()
    (alone,), (chained,) = producer.send("a"), producer.send("a", then=["last"])
    forward("q")
    assert last.serve() == ["aa"]
    forward("last")
    assert fields(producer, alone)["exclusive_version"] == "0=m"
    assert fields(producer, chained)["earlier_versions"] == "1=m"


# The other ways in


def test_a_job_runs_each_value_once_and_keeps_its_order(rig, hand):
    rows = random.Random(1).choices(range(1, 51), k=12_000)
    job = rig.queue().submit_job(rows)
    hand.drain(room=7)
    assert list(job.results()) == [2 * row for row in rows]
    assert sorted(hand.runs) == sorted(set(rows))


def test_later_stages_of_chains_share_their_runs(rig, producer, forward):
    first, last = Hand(rig.url), CachingHand(rig.url, queue="last")
    ids = producer.send("aaa", then=["last"])
    first.serve()
    forward("q")
    last.drain()
    forward("last")
    assert (producer.outcomes(ids), last.runs) == (["aa"] * 3, ["a"])


def test_a_purge_of_the_inbox_cancels_what_the_cache_could_answer(rig, hand, operator):
    rig.xadd(input="1")
    hand.admit_inbox()
    hand.drain()
    rig.xadd(input="1")
    operator.purge()
    assert [result["status"] for result in rig.results(2)] == ["ok", "cancelled"]


def test_hits_do_not_fill_an_outbox_past_its_bound(rig, producer):
    hand = CachingHand(rig.url)
    rig.redis.config_set("maxmemory", 40 * MIB)
    producer.send("a")
    hand.drain(output="x" * MIB)
    producer.send("a" * 60, notify="nobody")
    hand.drain()
    assert 8 <= rig.figures().held <= 12


# Bounds


def test_the_bound_holds_under_100000_tenants_and_the_oldest_go_first(rig, producer, inside):
    hand = CachingHand(rig.url, max_cache_bytes=MIB, max_batch_size=1000, result_ttl_s=0.001)
    for first in range(0, 100_000, 5000):
        producer.send_apart(range(first, first + 5000), lambda one: {"tenant": f"t{one}"})
        hand.drain()
        assert MIB / 2 < inside.cache_memory() <= rig.figures().cache_bytes <= MIB
    producer.send([99_999], tenant="t99999")
    producer.send([0], tenant="t0")
    assert inputs(hand.pull()) == [0]


def test_an_output_that_is_larger_than_the_cache_evicts_nothing(rig, producer):
    hand = CachingHand(rig.url, max_cache_bytes=10_000)
    producer.send("a")
    hand.drain()
    ids = producer.send("bbb")
    hand.drain(output="x" * 20_000)
    assert producer.outcomes(ids) == ["x" * 20_000] * 3
    assert is_hit(producer, "a")


def test_a_lower_bound_shrinks_the_cache(rig, hand, producer, inside):
    producer.send(range(3000))
    hand.drain()
    CachingHand(rig.url, name="new", max_cache_bytes=10_000).upkeep()
    assert 0 < rig.figures().cache_bytes <= 10_000
    assert len(inside.stored_for_the_cache()) < 30


def test_the_cache_takes_a_quarter_of_maxmemory_at_most(rig, producer, inside):
    hand = CachingHand(rig.url, result_ttl_s=0.001)
    rig.redis.config_set("maxmemory", 20 * MIB)
    for value in range(200):
        producer.admit([producer.prepare_with_ids([b"%d" % value], [value])])
        hand.drain(output="x" * 100_000)
    assert 3 * MIB < inside.cache_memory() <= 5 * MIB


def test_on_a_full_redis_the_cache_gives_way_and_those_that_wait_are_answered(rig, hand, inside):
    producer = HandProducer(rig.url)
    producer.send(range(1, 100))
    hand.drain(output="x" * 1000)
    ids = producer.send("ab" * 500 + "c")
    rig.redis.set("filler", bytes(8 * MIB))
    rig.redis.config_set("maxmemory", 8 * MIB)
    hand.runs.clear()
    hand.drain()
    assert producer.outcomes(ids) == ["aa", "bb"] * 500 + ["cc"]
    assert (sorted(hand.runs), inside.stored_for_the_cache()) == (["a", "b", "c"], set())


def test_deleting_the_queue_deletes_its_cache(rig, producer, operator):
    hand = CachingHand(rig.url)
    producer.send("a")
    hand.drain()
    hand.leave()
    operator.delete_queue()
    assert not rig.key_names()


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_each_task_ends_once_with_its_own_output(rig, producer, inside, seed):
    rng, hand = random.Random(seed), CachingHand(rig.url, max_cache_bytes=3000, max_attempts=99)
    sent, held = {}, []

    def send():
        values = rng.choices(range(1, 13), k=rng.choice([1, 5, 70]))
        options = rng.choice([{}, {"delay": 0.001}, {"notify": "n"}, {"result_ttl": 500}])
        options |= {"priority": rng.choice(["high", "normal", "low"]), "tenant": rng.choice("ab")}
        sent.update(zip(producer.send(values, **options), values, strict=True))

    def some():
        return [held.pop(rng.randrange(len(held))) for _ in range(min(len(held), 4))]

    moves = [
        send,
        lambda: held.extend(hand.pull(6)),
        lambda: hand.finish(some()),
        lambda: hand.finish(some(), is_sampled=True),
        lambda: hand.end([(task, FAILURE) for task in some()]),
        lambda: hand.retry_later(some(), rng.choice([0, 0.001])),
        lambda: hand.hand_back(some()),
        lambda: producer.cancel(rng.sample([*sent], min(len(sent), 20))),
        lambda: hand.load(rng.choice("mn")),
        hand.upkeep_once,
    ]
    for move in rng.choices(moves, [3, 5, 2, 1, 1, 1, 1, 1, 1, 1], k=120):
        move()
        inside.assert_consistent()
    hand.finish(held)
    until(lambda: hand.drain() or not (rig.figures().waiting or rig.figures().delayed))
    for value, outcome in zip(sent.values(), producer.outcomes([*sent]), strict=True):
        assert outcome in (2 * value, "error", "cancelled")
    assert Counter(producer.answered()) == Counter([*sent])
    assert rig.figures().cache_hits > 0


def test_a_hit_counts_in_the_usage_as_cached_and_with_no_tokens(rig, hand, producer):
    producer.send(["a", "a"], tenant="t")
    hand.drain(usage={"prompt_tokens": 7})
    producer.send(["a"], tenant="t")
    assert usage_of(rig.url) == {"t": Usage(tasks=3, cached=2, prompt_tokens=7)}
