"""What callers and probes are told while the server behind a queue takes no requests."""

from contextlib import closing
from itertools import count
from types import SimpleNamespace

import httpx2
import pytest

from support.openai_server import OpenAIServer
from support.servers import free_port
from support.waiting import until

_numbers = count()


@pytest.fixture(scope="module")
def web(start_gateway):
    return start_gateway(api_key="key-of-operator", tenant_keys="acme=acme").client("acme")


@pytest.fixture
def held(shared, web):
    """A queue of its own, with a worker and a server."""
    name, port = f"q{next(_numbers)}", free_port()
    with closing(OpenAIServer(shared, name)) as server:
        server.start()
        worker = shared.worker(f"{name}=proxy", option=f"url={server.url}", metrics_port=port)
        yield SimpleNamespace(
            name=name,
            server=server,
            queue=shared.queue(name),
            complete=lambda text="hi", **more: web.post(
                "/v1/completions", json={"model": name, "prompt": text, **more}
            ),
            get=lambda path: httpx2.get(f"http://127.0.0.1:{port}{path}", trust_env=False),
        )
        worker.kill()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("theirs", "ours"), [(429, 429), (503, 503), (500, 503)])
def test_a_retry_after_of_hours_reaches_the_caller(held, theirs, ours, stream):
    held.server.behave(f"status {theirs} 7200")
    answer = held.complete(stream=stream)
    assert answer.status_code == ours
    assert 7000 < int(answer.headers["Retry-After"]) <= 7200
    assert "x-should-retry" not in answer.headers


def test_a_caller_behind_a_backlog_is_told_too(held):
    held.server.behave("status 429 7200")
    held.queue.submit_many([f"row {number}" for number in range(100)], tenant="acme")
    assert held.complete("late").json()["error"]["code"] == "rate_limited"
    assert not held.server.requests("late")


def test_the_operators_expired_key_is_not_the_tenants_401(held):
    held.server.behave("status 401")
    answer = held.complete()
    assert (answer.status_code, "Retry-After" in answer.headers) == (503, True)
    assert "refuses the operator's credentials" in answer.json()["error"]["message"]


def test_callers_alone_are_enough_to_end_a_hold(held):
    held.server.behave("status 401")
    assert [held.complete(f"try {number}").status_code for number in range(4)] == [503] * 4
    held.server.behave("")
    until(lambda: held.complete().status_code == 200)


@pytest.mark.parametrize("state", ["say 400 API key expired", "html 404", "html 200", "status 302"])
def test_a_fault_of_the_server_in_disguise_holds_the_queue(held, shared, state):
    held.queue.submit("before").result(60)
    held.server.behave(state)
    tasks = held.queue.submit_many([f"row {number}" for number in range(10)])
    until(lambda: any(worker.hold for worker in shared.figures(held.name).workers.values()))
    held.server.behave("")
    assert all(task.result(60) for task in tasks)


@pytest.mark.parametrize("state", ["html 404", "html 200", "status 302"])
def test_a_worker_that_starts_while_an_ingress_answers_holds_the_queue(held, shared, state):
    held.server.behave(state)
    tasks = held.queue.submit_many([f"row {number}" for number in range(10)])
    until(lambda: any(worker.hold for worker in shared.figures(held.name).workers.values()))
    held.server.behave("")
    assert all(task.result(60) for task in tasks)


def test_a_caller_whose_input_must_wait_is_told_though_another_worker_is_free(held, shared):
    other = shared.worker(f"{held.name}=proxy", option=f"url={held.server.url}")
    assert held.complete("status 429 7200").status_code == 429
    other.kill()


def test_a_403_for_one_input_reaches_its_caller_and_holds_nothing(held):
    answer = held.complete("say 403 flagged")
    assert (answer.status_code, answer.json()["error"]["message"]) == (403, "flagged")
    assert held.get("/readyz").status_code == 200


def test_one_callers_refused_inputs_do_not_turn_another_away(held):
    held.queue.submit_many(["status 429 7200", "status 429 7201"], tenant="globex")
    assert held.complete("status 429 7202").status_code == 429
    assert held.complete("fine").status_code == 200


def test_a_caller_waits_out_a_short_refusal(held):
    assert held.complete("once status 503 2").status_code == 200


def test_a_wait_on_the_task_route_ends_early_and_the_task_stays(held, web):
    held.server.behave("status 429 7200")
    answer = web.post(f"/queues/{held.name}/tasks?wait=3600", json={"input": "hi"})
    assert (answer.status_code, answer.json()["status"]) == (202, "waiting")
    assert ("rate limit" in answer.json()["hold"], "Retry-After" in answer.headers) == (True, True)


def test_readyz_says_why_until_the_hold_ends(held):
    held.server.behave("status 401")
    task = held.queue.submit("hi")
    until(lambda: held.get("/readyz").status_code == 503)
    assert "the server answered 401" in held.get("/readyz").text
    held.server.behave("")
    task.result(60)
    until(lambda: held.get("/readyz").status_code == 200)


def test_a_clients_timeout_says_why(held):
    def message():
        with pytest.raises(TimeoutError) as timeout:
            task.result(0.1)
        return str(timeout.value)

    held.server.behave("status 401")
    task = held.queue.submit("hi")
    until(lambda: "is held: the server answered 401" in message())


def test_a_metric_counts_the_workers_that_are_held(held):
    held.server.behave("status 503")
    held.queue.submit("hi")
    until(
        lambda: f'jitney_queue_held_workers{{queue="{held.name}"}} 1' in held.get("/metrics").text
    )
