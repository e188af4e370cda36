import asyncio
import gc
import itertools
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitney import (
    AsyncQueue,
    BrokerUnavailable,
    JitneyError,
    Queue,
    TaskCancelled,
    TaskExpired,
    TaskFailed,
    TaskNotFound,
    TaskRejected,
)
from support.hand import Hand
from support.servers import free_port
from support.waiting import until


def test_a_task_through_its_states_from_its_own_client_and_from_another(rig):
    queue, other = rig.queue(), rig.queue()
    task = queue.submit("gate:a")
    found = other.task(task.id)
    assert (task.status(), found.status(), task.details) == ("waiting", "waiting", {})
    with pytest.raises(TimeoutError, match="goes on"):
        found.result(timeout=0.01)
    rig.worker()
    until(lambda: task.status() == "running")
    rig.open()
    assert task.result(30) == found.result(30) == rig.queue().task(task.id).result(0) == "GATE:A"
    assert (task.status(), task.details["instance"]) == ("ok", "w0/0")
    with pytest.raises(TaskFailed) as caught:
        queue.submit("raise").result(30)
    assert (caught.value.error_type, caught.value.message) == ("ValueError", "cannot serve raise")
    assert "in obey" in caught.value.traceback


def test_an_unknown_id_is_not_found_but_one_in_the_inbox_is(rig):
    queue = rig.queue()
    for use in ("result", "status", "cancel"):
        with pytest.raises(TaskNotFound, match="'nothing'"):
            getattr(queue.task("nothing"), use)()
    for number in range(600):
        rig.xadd(input=number, id=f"doc-{number}")
    assert queue.task("doc-599").status() == "waiting"


def test_a_task_expires_for_its_caller_with_no_worker_running(rig):
    with pytest.raises(TaskExpired):
        rig.queue().submit("x", ttl=0.05).result(30)


def test_bad_input_is_refused_by_name_and_its_neighbours_are_admitted(rig):
    queue, deep, loop = rig.queue(), [], []
    for _ in range(101):
        deep = [deep]
    loop.append(loop)
    for value, options, cause in [
        (object(), {}, "type object cannot be sent"),
        (deep, {}, "deeper than 100"),
        (loop, {}, "deeper than 100"),
        (1, {"colour": "red"}, "unknown field 'colour'"),
        (1, {"colour": None}, "unknown field 'colour'"),
        (1, {"size": True}, "size must be"),
        (1, {"reply_to": "a b"}, "reply_to must"),
        (1, {"tenant": "\ud800"}, "tenant must be valid"),
        (1, {"id": "x" * 2000}, "id is 2000 bytes"),
        (1, {"codec": "json"}, "codec is not an option"),
    ]:
        with pytest.raises(TaskRejected, match=cause):
            queue.submit(value, **options)
    for bulk in (queue.submit_many, queue.map):
        with pytest.raises(TaskRejected, match="id names one task"):
            bulk([1], id="x")
    with pytest.raises(TaskRejected, match="index 1") as caught:
        queue.submit_many([0, object(), 2])
    assert list(caught.value.admitted) == Hand(rig.url).serve() == [0, 2]
    for name in ("a b", "a{b}", ""):
        with pytest.raises(TaskRejected, match="no braces, spaces"):
            Queue(name)


def test_an_unreachable_redis_is_a_clear_error_without_the_password():
    with pytest.raises(
        BrokerUnavailable, match=r"cannot reach Redis at redis://127\.0\.0\.1"
    ) as caught:
        Queue("q", f"redis://me:hunter2@127.0.0.1:{free_port()}/0?password=hunter2").submit(1)
    assert "hunter2" not in str(caught.value)


def test_map_is_lazy_ordered_bounded_and_frees_what_it_has_read(rig):
    rig.worker("q=support.handlers:echo", instances="cpu,cpu")
    taken = []
    outputs = rig.queue().map((taken.append(n) or n for n in range(3000)), window=100)
    assert taken == []
    for number, output in enumerate(outputs):
        assert output == number
        assert len(taken) <= number + 100
        if number % 500 == 0:
            assert len(rig.key_names()) < 130
    assert len(taken) == 3000
    assert not rig.inside().task_ids()
    (stream,) = rig.inside().reply_streams()
    until(lambda: not rig.inside().reply_streams().get(stream))


def test_map_waits_for_room(rig):
    rig.worker("q=support.handlers:echo", max_queue_size=5)
    assert list(rig.queue().map(range(300), window=50)) == list(range(300))


def test_map_raises_in_the_failed_inputs_place_and_cancels_the_rest(rig):
    rig.worker(max_batch_size=1)
    queue = rig.queue()
    for bad, error in ((object(), TaskRejected), ("raise", TaskFailed)):
        outputs = queue.map(itertools.chain(["a", bad], itertools.repeat("sleep:0.05")))
        assert next(outputs) == "A"
        with pytest.raises(error):
            next(outputs)
        assert rig.figures().waiting == 0
        assert list(map(type, queue.map([bad, "a"], return_exceptions=True))) == [error, str]
    rig.assert_drained()


def test_1000_threads_wait_on_one_reader(rig):
    queue, submitted = rig.queue(), threading.Barrier(1001)

    def call(number):
        task = queue.submit(number)
        submitted.wait()
        return task.result(120)

    with ThreadPoolExecutor(1000) as pool:
        futures = [pool.submit(call, number) for number in range(1000)]
        submitted.wait(120)
        until(lambda: rig.redis.info("clients")["blocked_clients"] == 1)
        assert rig.redis.info("clients")["connected_clients"] < 20
        rig.worker("q=support.handlers:echo")
        assert [future.result() for future in futures] == list(range(1000))


def test_the_async_twin(rig):
    async def numbers():
        for number in range(500):
            yield str(number)

    async def main():
        async with AsyncQueue("q", rig.url) as queue:
            tasks = await asyncio.gather(*(queue.submit(str(number)) for number in range(1000)))
            waits = asyncio.gather(*(task.result(120) for task in tasks))
            unwanted = await queue.submit("x", id="unwanted")
            with pytest.raises(TimeoutError):
                await unwanted.result(0.01)
            assert (await unwanted.status(), await unwanted.cancel()) == ("waiting", True)
            with pytest.raises(TaskCancelled):
                await queue.task("unwanted").result()
            await asyncio.to_thread(rig.worker)
            assert await waits == [str(number) for number in range(1000)]
            assert [one async for one in queue.map(numbers(), window=64)] == (await waits)[:500]
            assert [await task.result() for task in await queue.submit_many(list("ab"))] == [
                "A",
                "B",
            ]

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_client_survives_fork_while_its_reader_runs(rig):
    rig.worker("q=support.handlers:echo")
    queue = rig.queue()
    assert queue.submit("warm").result(30) == "warm"
    inherited = queue.submit("inherited", delay=0.5)

    def child(name):
        texts = [f"{name}{number}" for number in range(200)]
        assert [task.result(30) for task in queue.submit_many(texts)] == texts
        assert inherited.result(30) == "inherited"
        queue.close()

    children = [multiprocessing.get_context("fork").Process(target=child, args=n) for n in "abc"]
    for process in children:
        process.start()
    assert list(queue.map(range(500))) == list(range(500))
    for process in children:
        process.join(60)
    assert [process.exitcode for process in children] == [0, 0, 0]
    assert inherited.result(30) == "inherited"


def test_closing_ends_waits_and_a_forgotten_client_leaves_no_thread(rig):
    before = set(threading.enumerate())
    queue = Queue("q", rig.url)
    task = queue.submit(1, stream=True)
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(task.result), pool.submit(list, task.stream())]
        until(lambda: rig.redis.info("clients")["blocked_clients"])
        queue.close()
        for waiting in waits:
            with pytest.raises(JitneyError, match="is closed"):
                waiting.result(30)
    Queue("q", rig.url).submit(2)
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before)
    assert Hand(rig.url).serve() == [1, 2]


def test_the_client_and_the_worker_import_nothing_heavy(rig):
    program = (
        "import sys, jitney, jitney.cli.servers.worker, jitney.worker.service\n"
        "jitney.Queue('q').submit('x'); jitney.AsyncQueue('q')\n"
        "print({'torch', 'celery', 'numpy'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", program], env=rig.environment, capture_output=True)
    assert done.stdout == b"set()\n", done.stderr
