"""How long results stay in Redis, and what a waiting caller is told."""

import asyncio
import signal
import subprocess
import sys
import threading

import pytest

from jitney import AsyncQueue, JitneyError, Queue, TaskNotFound, TaskRejected
from jitney.base.records import Ending
from jitney.broker import producer
from jitney.broker.consumer import steps
from support.hand import Hand
from support.waiting import until


def records(rig):
    return rig.inside().task_ids() | rig.inside().stored_for_chunks()


def test_forget_frees_an_ended_tasks_result_chunks_and_id_and_nothing_else(rig):
    hand, queue = Hand(rig.url), rig.queue()
    task = queue.submit("first", id="doc", stream=True)
    assert not task.forget()
    hand.serve()
    assert (task.forget(), task.forget(), records(rig)) == (True, True, set())
    assert task.result(0) == "first"
    with pytest.raises(TaskNotFound):
        queue.task("doc").forget()
    again = queue.submit("second", id="doc")
    assert task.forget()  # The old handle must not harm the new task of that id.
    assert (hand.serve(), again.result(30)) == (["second"], "second")


@pytest.fixture
def slow_reader(monkeypatch):
    """Reads of reply streams wait for `go`, or for a drain of the stream to begin."""
    go, read, mark = threading.Event(), producer.read_results, producer.mark_results
    monkeypatch.setattr(producer, "read_results", lambda *args: go.wait(60) and read(*args))
    monkeypatch.setattr(producer, "mark_results", lambda *args: go.set() or mark(*args))
    yield go
    go.set()


@pytest.mark.parametrize("freed_by", ["forget", "its time"])
def test_a_reused_id_never_gets_the_earlier_tasks_result(rig, slow_reader, freed_by):
    hand, queue = Hand(rig.url), rig.queue()
    old = queue.submit("old", id="doc")
    with pytest.raises(TimeoutError):
        old.result(0)
    hand.serve()
    if freed_by == "forget":
        assert old.forget()
    else:
        rig.inside().lose_tasks("doc")
    new = queue.submit("new", id="doc")
    threading.Timer(0.05, slow_reader.set).start()
    with pytest.raises(TimeoutError):
        new.result(0.3)
    hand.serve()
    assert freed_by != "forget" or old.forget()
    assert new.result(30) == "new"


def test_a_result_that_has_outlived_its_record_in_the_stream_is_found(rig, slow_reader):
    task = rig.queue().submit("x", result_ttl=0)
    Hand(rig.url).serve()
    until(lambda: not records(rig))
    assert (task.status(), task.forget(), task.result(0)) == ("ok", True, "x")


@pytest.mark.parametrize("size", [1, 2**20], ids=["pushed", "dropped"])
def test_a_stream_whose_log_is_freed_ends_whole_or_says_what_is_lost(rig, size):
    rig.worker("q=support.handlers:spell")
    chunks = rig.queue().submit(f"a gate:a huge:{size} z", stream=True, result_ttl=0).stream()
    assert next(chunks) == "A"
    rig.open()
    until(lambda: not records(rig))
    if size == 1:
        assert list(chunks) == ["GATE:A", "x", "Z"]
    else:
        with pytest.raises(TaskNotFound, match="longer result_ttl"):
            list(chunks)


def test_the_async_twin_forgets(rig):
    async def main():
        async with AsyncQueue("q", rig.url) as queue:
            task = await queue.submit("x")
            before = await task.forget()
            Hand(rig.url).serve()
            return before, await task.forget()

    assert (asyncio.run(main()), records(rig)) == ((False, True), set())


@pytest.mark.parametrize("end", ["served", "cancelled", "retried"])
def test_result_ttl_shortens_the_stay_of_a_result_and_never_lengthens_it(rig, end):
    rig.worker(result_ttl_s=1000, retry_backoff_s=0)
    queue, options = rig.queue(), {"delay": 1000} if end == "cancelled" else {}
    for name, seconds, kept_s in (("short", 200, 200), ("long", 5000, 1000), ("none", None, 1000)):
        text = f"flaky:1:{name}" if end == "retried" else name
        task = queue.submit(text, id=name, result_ttl=seconds, stream=True, **options)
        assert task.cancel() if end == "cancelled" else task.result(30)
        assert kept_s - 100 < rig.inside().task_expiry_s(name.encode()) <= kept_s
        assert rig.inside().chunks_expiry_s(name.encode()) <= kept_s


@pytest.mark.parametrize("end", ["served", "cancelled"])
def test_chunks_stay_as_long_as_their_result(rig, end):
    rig.worker("q=support.handlers:spell", result_ttl_s=1000)
    for name, seconds, kept_s in (("short", 200, 200), ("long", 5000, 1000), ("none", None, 1000)):
        task = rig.queue().submit(f"a gate:{name} z", id=name, result_ttl=seconds, stream=True)
        assert next(task.stream()) == "A"
        assert end == "served" or task.cancel()
        rig.open(name)
        assert end == "cancelled" or task.result(30)
        assert kept_s - 100 < rig.inside().chunks_expiry_s(name.encode()) <= kept_s


def test_result_ttl_is_a_task_field_on_the_wire_and_its_caller_hears_even_of_0(rig):
    rig.worker()
    rig.xadd(input='"x"', result_ttl="0", reply_to="me")
    assert rig.results(1, "me")[0]["output"] == '"X"'
    assert [task.result(30) for task in rig.queue().submit_many(list("ab"), result_ttl=0)] == [
        "A",
        "B",
    ]
    until(lambda: not records(rig))
    with pytest.raises(TaskRejected, match="result_ttl must be a number of seconds"):
        rig.queue().submit("x", result_ttl=-1)


def test_a_client_that_is_gone_gets_no_second_copy_of_its_results(rig):
    before = set(threading.enumerate())
    with Queue("q", rig.url) as queue:
        ids = [task.id for task in queue.submit_many(list("ab"))]
    until(lambda: set(threading.enumerate()) <= before)
    Hand(rig.url).serve()
    assert not rig.inside().stored_for_readers()
    assert [rig.queue().task(task_id).result(0) for task_id in ids] == ["a", "b"]


def test_results_that_the_stream_missed_are_all_found_at_the_first_look(rig):
    hand, queue = Hand(rig.url), rig.queue()
    *tasks, lost, also_lost = queue.submit_many(range(502))
    lose_two = producer.forget(hand.consumer.keys, [(lost.id.encode(), 2)])

    def serve_with_no_stream():
        with rig.redis.pipeline() as both:
            rig.inside().lose_reply_streams(both)
            endings = steps.finish([Ending(task, task.input) for task in held])
            for call in (*hand.consumer.report(endings), lose_two):
                both.execute_command(*call.command)
            both.execute()

    held = [task for _ in range(2) for task in hand.pull(251)]
    hand.run([*hand.consumer.report(steps.start(held)), lose_two])  # This only loads the scripts.
    serve_with_no_stream()
    assert tasks[0].result(30) == 0
    until(lambda: tasks[-1].details or tasks[-1].tracked.result)
    assert [task.result(0) for task in tasks] == list(range(500))
    until(lambda: not also_lost.tracked.reply)
    with pytest.raises(TaskNotFound):
        also_lost.result(0)


def test_a_timeout_says_that_no_worker_serves_the_queue_or_that_it_is_loading(rig):
    task = rig.queue().submit("gate:a")

    def message():
        with pytest.raises(TimeoutError) as caught:
            task.result(0.01)
        return str(caught.value)

    async def awaited():
        async with AsyncQueue("q", rig.url) as queue:
            with pytest.raises(TimeoutError) as caught:
                await queue.task(task.id).result(0.01)
        return str(caught.value)

    until(lambda: "no worker serves the queue 'q'" in message())
    until(lambda: "no worker serves the queue 'q'" in asyncio.run(awaited()))
    rig.worker(option="load_gate=load", wait=False)
    until(lambda: "is still loading" in message())
    rig.open("load")
    until(lambda: task.status() == "running")
    until(lambda: message().endswith("has no result after 0.01 s; it goes on"))


def test_a_closed_client_sends_nothing(rig):
    queue, twin = Queue("q", rig.url), AsyncQueue("q", rig.url)
    queue.close()
    asyncio.run(twin.close())
    for send in (
        lambda: queue.submit(1, id="mine"),
        lambda: queue.submit(1),
        lambda: queue.submit_many([1]),
        lambda: asyncio.run(twin.submit(1, id="mine")),
    ):
        with pytest.raises(JitneyError, match="is closed"):
            send()
    assert rig.key_names() == set()


def test_map_goes_on_after_its_process_has_slept_for_longer_than_an_outage_may_last(rig):
    rig.worker(max_batch_size=1)
    proxy = rig.proxy()
    program = "import jitney; print(*jitney.Queue('q').map(['gate:a', *'bcd']))"
    patience = {"JITNEY_REDIS_URL": proxy.url, "JITNEY_REDIS_OUTAGE_S": "1"}
    command, environment = [sys.executable, "-c", program], rig.environment | patience
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as caller:
        until(lambda: rig.seen() and rig.redis.info("clients")["blocked_clients"] == 2)
        caller.send_signal(signal.SIGSTOP)
        proxy.cut()
        rig.inside().lose_reply_streams()
        rig.open()
        rig.redis.set("asleep", "", px=1200)
        until(lambda: not rig.redis.exists("asleep"))
        caller.send_signal(signal.SIGCONT)
        assert caller.communicate(timeout=60)[0] == b"GATE:A B C D\n"
