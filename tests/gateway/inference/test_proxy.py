"""The built-in `proxy`, from a Python client and through the gateway, before real servers."""

import email.utils
import json
import time
from contextlib import closing

import openai
import pytest

from jitney import TaskFailed
from support.openai_server import DELTAS, REFUSAL, OpenAIServer
from support.waiting import until

KEY = "sk-0123456789/secret-of-the-server"
BACK = """
def talk(requests):
    for index in range(len(requests)):
        yield index, "a"
        yield index, "b"
    return [{"text": "ab", "finish_reason": "stop"}] * len(requests)

def vectors(texts):
    return [[len(text), 0.5] for text in texts]
"""
CONFIG = """
retry_backoff_s = 0.01

[queues.q]
handler = "proxy"
model = "theirs"
max_batch_size = 4
max_output_bytes = 400000
options = {{ url = "{server}/?v=1", api_key_env = "SERVER_KEY" }}

[queues.talk]
handler = "own:talk"

[queues.vectors]
handler = "own:vectors"

[queues.far-talk]
handler = "proxy"
model = "talk"
options = {{ url = "{back}/v1", api_key_env = "SERVER_KEY", allow_media_urls = true }}

[queues.far-vectors]
handler = "proxy"
model = "vectors"
options = {{ url = "{back}/v1", api_key_env = "SERVER_KEY" }}
"""
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(shared):
    with closing(OpenAIServer(shared, "requests")) as server:
        server.start()
        yield server


@pytest.fixture(scope="module")
def gateway(shared, server, start_gateway):
    """The queue q is before the scripted server, and far-* are before a second gateway."""
    back = start_gateway(api_key=KEY)
    (shared.folder / "own.py").write_text(BACK)
    (shared.folder / "jitney.toml").write_text(CONFIG.format(server=server.url, back=back.url))
    queues = ("q", "talk", "vectors", "far-talk", "far-vectors")
    environment = shared.environment | {"SERVER_KEY": f"{KEY}\n"}
    shared.worker(*queues, environment=environment, log_level="debug")
    return start_gateway()


@pytest.fixture(scope="module")
def queue(shared, gateway):
    return shared.queue()


@pytest.fixture(scope="module")
def web(gateway):
    return gateway.client()


@pytest.fixture(scope="module")
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="the caller's", max_retries=0) as ai:
        yield ai


@pytest.fixture(autouse=True)
def _after_a_success(queue):
    """Different inputs that fail with no success between would hold the queue."""
    queue.submit("fine").result(timeout=60)


def whole(prompt, **fields):
    return {"path": "/completions", "body": {"prompt": prompt, **fields}}


def failure(task):
    with pytest.raises(TaskFailed) as caught:
        task.result(timeout=60)
    return caught.value


def complete(web, prompt, **fields):
    return web.post("/v1/completions", json={"model": "q", "prompt": prompt, **fields})


def events(response):
    return [line.removeprefix("data: ") for line in response.text.split("\n") if line]


def test_a_second_gateway_serves_through_it_streamed_or_not(shared, web, client):
    chat = client.chat.completions.create
    assert chat(model="far-talk", messages=HELLO).choices[0].message.content == "ab"
    pieces = chat(model="far-talk", messages=HELLO, stream=True)
    assert [piece.choices[0].delta.content for piece in pieces] == ["a", "b", None]
    both = web.post("/v1/completions", json={"model": "far-talk", "prompt": ["x", "y"]})
    assert [choice["text"] for choice in both.json()["choices"]] == ["ab", "ab"]
    vectors = client.embeddings.create(model="far-vectors", input=["a", "bcd"]).data
    assert [one.embedding for one in vectors] == [[1, 0.5], [3, 0.5]]
    with pytest.raises(openai.BadRequestError) as refused:
        chat(model="far-talk", messages=HELLO, extra_body={"top_a": 1}, stream=True)
    assert (refused.value.code, refused.value.param) == ("unsupported_parameter", "top_a")

    far = shared.queue("far-talk")
    assert list(far.submit({"messages": HELLO}, stream=True).stream()) == ["a", "b"]
    assert far.submit("x").result(timeout=60)["text"] == "ab"


@pytest.mark.parametrize("path", ["/chat/completions", "/completions", "/embeddings"])
@pytest.mark.parametrize("size", [4, 100_000])
def test_the_gateway_passes_a_request_whole(server, web, path, size):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    tool = {"function": {"parameters": {"properties": {"url": {"type": "string"}}}}}
    body = {"messages": [{"content": [image]}], "tools": [tool], "input": [[1]], "new": {"n": None}}
    answer = web.post(f"/v1{path}", json={"model": "q", "Model": "dear", **body}, auth=("a", "b"))
    assert answer.json()["got"] == body | {"model": "theirs"}
    sent = server.requests()[-1]
    assert (sent["path"], sent["Authorization"]) == (f"/v1{path}?v=1", f"Bearer {KEY}")


def test_a_stream_passes_event_by_event_and_its_output_is_the_whole_answer(queue, web):
    *passed, done = events(complete(web, "fine", stream=True))
    chunks = list(map(json.loads, passed))
    assert ([one["choices"][0]["delta"] for one in chunks[:3]], done) == (DELTAS, "[DONE]")
    task = queue.submit(whole("fine", stream=True), stream=True)
    assert list(task.stream()) == chunks
    answer = task.result()
    assert (answer["id"], answer["object"], answer["odd"]) == ("1", "chat.completion", "x")
    (choice,) = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("é\u2028b", "tool_calls")
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a":1}'}
    assert complete(web, "whole", stream=True).json()["choices"][0]["text"] == "whole"


def test_it_takes_and_returns_what_generate_does(server, queue):
    usage = {"prompt_tokens": 3, "cached_tokens": 1, "output_tokens": 2}
    task = queue.submit({"prompt": "hi", "stop": "."})
    assert task.result(timeout=60) == {"text": "hi", "finish_reason": "length", **usage}
    assert task.details["usage"] == usage
    sent = {"prompt": "hi", "max_tokens": 256, "temperature": 0, "stop": ["."], "model": "theirs"}
    assert server.requests("hi")[0]["body"] == sent

    chat = {"messages": HELLO, "max_tokens": 2**31, "seed": None, "json_schema": {"type": "null"}}
    task = queue.submit(chat, stream=True)
    assert list(task.stream()) == ["é\u2028", "b"]
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    ending = {"tool_calls": [call], "finish_reason": "tool_calls"}
    assert task.result() == {"text": "é\u2028b", **ending, **usage}
    sent = server.requests()[-1]
    assert sent["path"].startswith("/v1/chat/completions")
    assert sent["Connection"] == "close"
    assert not {"max_tokens", "seed"} & sent["body"].keys()
    assert sent["body"]["response_format"]["json_schema"]["schema"] == {"type": "null"}


def test_max_batch_size_requests_are_in_flight_and_each_ends_on_its_own(shared, server, queue):
    slow = queue.submit_many([f"gate slow {number}" for number in range(3)])
    assert len(list(queue.map([f"quick {number}" for number in range(20)]))) == 20
    slow += queue.submit_many([f"gate slow {number}" for number in range(3, 6)])
    until(lambda: shared.figures().running == 4 and server.requests("gate slow 3"))
    shared.await_delivery()
    assert not server.requests("gate slow 4")
    shared.open("slow")
    assert [task.result(timeout=60)["text"][-1] for task in slow] == list("012345")


@pytest.mark.parametrize("status", [400, 404, 422])
@pytest.mark.parametrize("stream", [False, True])
def test_the_servers_4xx_reaches_the_caller_as_it_is(web, status, stream):
    answer = complete(web, f"status {status}", stream=stream)
    assert (answer.status_code, answer.text) == (status, REFUSAL)
    assert answer.headers["content-type"] == "application/json"


def test_a_4xx_is_not_retried_wherever_it_comes(server, queue, web):
    refused = failure(queue.submit("status 410"))
    assert (refused.code, refused.message) == ("http_410", REFUSAL)
    assert len(server.requests("status 410")) == 1
    page = complete(web, "html 413")
    assert (page.status_code, page.text) == (413, "<p>no</p>")
    assert page.headers.get_list("content-type") == ["text/plain; charset=utf-8"]
    late = events(complete(web, "fail 400", stream=True))[-1]
    assert json.loads(late) == {"error": {"message": "late", "code": 400}}


@pytest.mark.parametrize(
    "script", ["status 408", "status 409", "status 500", "drop", "header 400 x-should-retry true"]
)
def test_a_plain_failure_is_retried_until_the_attempts_are_spent(server, queue, web, script):
    task = queue.submit(f"once {script}")
    assert (task.result(timeout=60)["finish_reason"], task.details["attempts"]) == ("length", 2)
    answer = complete(web, script)
    assert (answer.status_code, answer.json()["error"]["code"]) == (502, "retries_exhausted")
    assert len(server.requests(script)) == 3
    assert not any("Cookie" in one for one in server.requests())


@pytest.mark.parametrize("status", ["401", "402", "403", "429", "502", "503 soon", "529"])
def test_a_fault_of_the_server_spends_no_attempt(queue, status):
    task = queue.submit(f"once status {status}")
    assert (task.result(timeout=60)["finish_reason"], task.details["attempts"]) == ("length", 1)


def test_bad_inputs_that_no_sound_one_follows_end_once_a_canary_has_passed(server, queue):
    tasks = queue.submit_many(["status 500", "status 504"])
    assert [failure(task).code for task in tasks] == ["retries_exhausted"] * 2
    assert server.requests("OK")[-1]["body"] == {"prompt": "OK", "max_tokens": 1, "model": "theirs"}


def test_a_failure_that_the_server_calls_final_is_not_retried(server, queue):
    assert failure(queue.submit(script := "header 502 x-should-retry false")).code == "http_502"
    assert len(server.requests(script)) == 1


@pytest.mark.parametrize(
    "ending",
    [
        'error:{"code":500,"message":"late"}',
        "error:late",
        'event:error data:{"message":"late"}',
        'data:{"object":"error","message":"late"}',
        'data:{"choices":[{"finish_reason":"error","text":"late"}]}',
    ],
)
def test_an_error_in_a_stream_is_one_though_done_follows(queue, ending):
    assert "late" in failure(queue.submit(f"end-with {ending}", stream=True)).message


def test_nan_in_an_answer_is_named(queue):
    assert "holds NaN" in failure(queue.submit(whole("nan"))).message


def test_an_input_that_speaks_of_a_key_does_not_pass_for_a_bad_key(queue):
    assert failure(queue.submit("say 400 API key expired")).code == "http_400"


def test_the_traceparent_reaches_the_server(server, queue):
    traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
    queue.submit("traced", traceparent=traceparent).result(timeout=60)
    assert server.requests("traced")[0]["traceparent"] == traceparent


def test_each_tenants_request_has_its_own_salt(queue):
    tasks = [queue.submit(whole("salted"), tenant=tenant) for tenant in ("acme", "globex")]
    assert len({task.result(timeout=60)["got"]["cache_salt"] for task in tasks}) == 2


@pytest.mark.parametrize("script", ["echo 400", "once echo 400"])
def test_a_tenant_cannot_switch_salts_off_with_a_bad_request(queue, script):
    assert failure(queue.submit(whole(script), tenant="acme")).code == "http_400"
    assert "cache_salt" in queue.submit(whole("next"), tenant="globex").result(timeout=60)["got"]


def test_a_server_that_refuses_a_canarys_salt_gets_no_more(shared):
    with closing(OpenAIServer(shared, "strict")) as strict:
        strict.start("strict")
        shared.worker("strict=proxy", option=f"url={strict.url}")
        for _ in range(3):
            shared.queue("strict").submit("fine", tenant="acme").result(timeout=60)
        assert [one["refused"] for one in strict.requests()] == [True, True, False, False, False]


@pytest.mark.parametrize("script", ["cut", "fail 500"])
def test_a_stream_that_breaks_off_starts_over(queue, script):
    task = queue.submit(f"once {script}", stream=True)
    assert (task.result(timeout=60)["text"], task.details["attempts"]) == ("é\u2028b", 2)
    assert list(queue.task(task.id).stream()) == ["é\u2028", "b"]


def test_retry_after_sets_the_wait_in_seconds_or_as_a_date(server, queue):
    due_at = int(time.time()) + 2
    scripts = [
        "once status 429 1",
        f"once status 503 {email.utils.formatdate(due_at, usegmt=True)}",
    ]
    for task in queue.submit_many(scripts):
        task.result(timeout=60)
    in_seconds, by_date = ([one["at"] for one in server.requests(script)] for script in scripts)
    assert in_seconds[1] - in_seconds[0] >= 0.99
    assert by_date[1] >= due_at - 0.01


def test_retry_after_ms_sets_the_wait(server, queue):
    queue.submit(script := "once header 409 retry-after-ms 700").result(timeout=60)
    first, second = (one["at"] for one in server.requests(script))
    assert second - first >= 0.69


def test_cancel_closes_the_request_and_so_does_a_caller_who_leaves(server, queue, web):
    task = queue.submit("gate never")
    until(lambda: server.requests("gate never"))
    assert task.cancel()
    until(lambda: "gate never" in server.closed())
    body = {"model": "q", "prompt": "gate gone", "stream": True}
    with web.stream("POST", "/v1/completions", json=body) as response:
        assert next(response.iter_lines()).startswith("data: ")
    until(lambda: "gate gone" in server.closed())


def test_no_redirect_is_followed_and_a_strange_answer_is_named(server, queue):
    for status in (301, 307):
        refused = failure(queue.submit(f"status {status}"))
        assert (refused.code, "redirect" in refused.message) == ("bad_answer", True)
    assert not any("moved" in one["path"] for one in server.requests())
    assert "not a JSON object" in failure(queue.submit("html 200")).message
    assert "max_output_bytes" in failure(queue.submit(whole("large"))).message


@pytest.mark.parametrize("answer", ["status 302", "html 404", "html 200"])
def test_the_last_answer_of_an_ingress_before_its_service_returns_fails_no_task(queue, answer):
    assert queue.submit(f"once {answer}").result(60)["text"]


def test_the_last_refusal_of_a_key_before_it_is_renewed_fails_no_task(queue):
    assert queue.submit("once say 400 API key expired").result(60)["text"]


def test_a_task_chooses_no_path_and_no_media_url(server, queue, web):
    before = len(server.requests())
    assert failure(queue.submit({"path": "/../admin", "body": {}})).code == "invalid_input"
    chat = {"messages": [{"content": [{"image_url": {"url": f"{server.url}/cat.png"}}]}]}
    answer = web.post("/v1/chat/completions", json={"model": "q", **chat})
    assert (answer.status_code, "allow_media_urls" in answer.text) == (400, True)
    assert len(server.requests()) == before
    allowed = web.post("/v1/chat/completions", json={"model": "far-talk", **chat})
    assert allowed.json()["error"]["param"] == "messages.0.role"  # The second gateway has it.


def test_the_key_reaches_no_result_log_or_redis_though_the_server_quotes_it(shared, gateway, queue):
    with shared.redis.monitor() as monitor:
        assert queue.submit("quote 200").result(timeout=60)["text"] == "Bearer [key]"
        told = [failure(queue.submit(script)) for script in ("quote 500", "quote 400", "garble")]
        shared.redis.echo("the end")
        commands = iter(lambda: monitor.next_command()["command"], "ECHO the end")
        everything = [*commands, gateway.output, shared.workers[0].output]
    assert "Bearer [key]" in told[0].message
    assert any("Bearer [key]" in text for text in everything)
    assert not any("secret" in text for text in everything + [one.traceback for one in told])


def test_the_gateway_follows_a_queue_that_changes_its_handler(shared, server, web):
    def status():
        return web.post(
            "/v1/completions", json={"model": "swap", "prompt": "x", "top_a": 1}
        ).status_code

    worker = shared.worker("swap=own:talk")
    assert status() == 400
    worker.stop()
    shared.worker("swap=proxy", option=f"url={server.url}")
    until(lambda: status() == 200)


def test_require_json_fails_an_answer_that_is_cut_off(queue):
    cut, ended = queue.submit_many({"prompt": one, "require_json": True} for one in ("[1", "[1]"))
    assert (failure(cut).code, cut.details["usage"]["output_tokens"]) == ("cut_off", 2)
    assert ended.result(timeout=60)["text"] == "[1]"


def test_a_job_under_a_schema_counts_answers_that_are_cut_off_as_failed(shared, queue):
    (shared.folder / "schema.json").write_text('{"type": "object"}')
    rows = "\n".join(f"row {at}" for at in range(12))
    job = shared.cli("job", "submit", "q", "--schema", "schema.json", stdin=rows).stdout.strip()
    status = queue.job(job).wait(timeout=60)
    assert (status["ok"], status["failed"]) == (0, 12)
