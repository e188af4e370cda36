"""The server behind `proxy` is down, dies or hangs, and so does the worker."""

from contextlib import closing

import pytest

from jitney import TaskFailed, testing
from support.openai_server import OpenAIServer
from support.waiting import until


@pytest.fixture
def server(rig):
    with closing(OpenAIServer(rig, "requests")) as server:
        yield server


def start_worker(rig, server, **more):
    settings = {"option": f"url={server.url}", "max_batch_size": 8, "max_attempts": 1}
    return rig.worker("q=proxy", wait=False, **settings, **more)


def test_a_late_server_and_a_kill_of_the_worker_and_then_the_server_cost_nothing(rig, server):
    def await_in_flight(gate, count):
        until(lambda: sum(gate in one["body"]["prompt"] for one in server.requests()) >= count)

    queue, first = rig.queue(), start_worker(rig, server, lease_s=1)
    prompts = [f"gate {gate} {number}" for gate in ("one", "two") for number in range(30)]
    tasks = [queue.submit(one, reply_to="me") for one in prompts]
    assert "does not answer" in until(lambda: first.events("instance_unavailable"))[0]["reason"]
    rig.await_delivery()
    assert (rig.consumers(), rig.figures().waiting) == ({}, 60)

    server.start()
    await_in_flight("one", 8)
    assert not any("torch" in one.path for child in first.children() for one in child.memory_maps())
    first.kill()
    second = start_worker(rig, server)
    rig.open("one")
    await_in_flight("two", 8)
    streamed = queue.submit("fine", stream=True)

    server.kill()
    until(lambda: second.events("instance_unavailable") and not rig.figures().running)
    until(lambda: not rig.consumers())
    rig.open("two")
    server.start()
    assert [task.result(timeout=60)["text"] for task in tasks] == prompts
    assert {task.details["attempts"] for task in tasks} == {1}
    assert list(streamed.stream()) == ["é\u2028", "b"]
    assert len(rig.results(60, "me")) == 60
    assert not second.events("task_failed") + second.events("instance_lost")
    rig.assert_drained()

    server.kill()  # With no task to notice it, a probe does.
    until(lambda: not rig.consumers())
    assert second.stop() == 0
    assert "Unclosed" not in second.output


def test_a_request_that_keeps_crashing_the_server_fails_alone(rig, server):
    queue, worker = rig.queue(), start_worker(rig, server)
    server.start()
    poison = queue.submit("crash")
    for _ in range(3):
        until(server.has_exited)
        until(lambda: not rig.consumers())
        server.start()
    with pytest.raises(TaskFailed, match="connection to the server was lost"):
        poison.result(timeout=60)
    assert queue.submit("next").result(timeout=60)["text"] == "next"
    assert not worker.events("instance_lost")


def test_the_mates_of_a_request_that_keeps_crashing_the_server_spend_no_attempt(rig, server):
    def restart_until(condition):
        if server.has_exited():
            until(lambda: not rig.consumers())
            server.start()
        return condition()

    queue = rig.queue()
    start_worker(rig, server)
    server.start()
    mates = queue.submit_many([f"gate mates {number}" for number in range(3)])
    until(lambda: len(server.requests()) == 3)
    poison = queue.submit("crash")
    until(lambda: restart_until(lambda: len(server.requests("crash")) == 2))
    rig.open("mates")
    until(lambda: restart_until(lambda: poison.status() == "error"))
    until(lambda: restart_until(lambda: all(mate.status() == "ok" for mate in mates)))


def test_a_request_that_gets_only_keep_alives_times_out_alone(rig, server):
    server.start()
    # The request's own timeout comes first by a tenth of this, which a stall must not use up.
    settings = {"option": f"url={server.url}", "batch_timeout_s": 5, "max_attempts": 1}
    worker, queue = rig.worker("q=proxy", **settings), rig.queue()
    hung, sent = queue.submit("ping", stream=True), []
    until(lambda: sent.append(queue.submit(f"fine {len(sent)}")) or hung.status() == "error")
    with pytest.raises(TaskFailed, match="timed out: the server sent no answer"):
        hung.result()
    assert all(task.result(60) for task in sent)
    assert len(server.requests()) == len(sent) + 1
    assert not worker.events("instance_lost")


def test_a_task_that_was_told_to_wait_does_not_use_up_the_rate_limit(rig, server):
    server.start()
    rig.worker("q=proxy", option=f"url={server.url}", rate_limit=1)
    queue, refused = rig.queue(), "status 503 30"
    queue.submit(refused)
    until(lambda: server.requests(refused))
    assert queue.submit("fine").result(60)["text"] == "fine"
    assert len(server.requests(refused)) == 1


def test_with_no_worker_a_server_that_is_down_or_silent_fails_the_task(server):
    def run(prompt, **settings):
        return testing.run("proxy", [prompt], options={"url": server.url}, **settings)[0]

    assert run("hello").code == "unavailable"
    server.start()
    assert run("hello")["text"] == "hello"
    assert "timed out" in run("gate never", batch_timeout_s=0.2).message
