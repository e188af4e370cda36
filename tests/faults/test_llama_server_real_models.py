"""llama.cpp's own server behind `proxy`, with a real model."""

import json
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from typing import Literal

import anthropic
import openai
import psutil
import pydantic
import pytest

from support.programs import needs
from support.rig import ROOT, is_gone
from support.servers import free_port
from support.waiting import until

from ..gateway.conftest import Gateway

pytestmark = needs("llama-server")


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Only for this import, since the checkout's folders have names like config and worker.
        patch.syspath_prepend(ROOT)
        from benchmarks.peers.gguf_file import write_gguf  # It imports torch, so not at collection.
    file = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_gguf("HuggingFaceTB/SmolLM2-135M-Instruct", file, eight_bit=True)
    return file


@pytest.fixture
def start_server(rig, model_file):
    """The queue q has a worker, whose server this starts."""
    port = free_port()
    flags = "--model", model_file, "--host", "127.0.0.1", "--port", port, "--threads", 1, "-c", 1024
    rig.worker("q=proxy", option=f"url=http://127.0.0.1:{port}/v1", wait=False)
    with ExitStack() as stack:

        def start():
            log = stack.enter_context((rig.folder / "llama.log").open("ab"))
            command = ["llama-server", *map(str, flags)]
            server = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(server.kill)
            return server

        yield start


def test_no_row_fails_when_the_server_is_stopped_and_then_killed(rig, start_server):
    server = start_server()
    rows = [{"prompt": f"{number}, {number + 1},", "max_tokens": 2} for number in range(120)]
    job = rig.queue().submit_job(rows, tenant="acme")
    for number in (signal.SIGTERM, signal.SIGKILL):
        done = job.status()["ok"]
        until(lambda done=done: job.status()["ok"] > done, 200)
        server.send_signal(number)
        with suppress(subprocess.TimeoutExpired):  # It may wait for its queued requests.
            server.wait(2)
        server.kill()
        server.wait()
        assert job.status()["state"] == "running"
        server = start_server()
    assert (job.wait(300)["ok"], rig.figures().dead) == (120, 0)
    assert all(output["output_tokens"] for output in job.results())


def test_a_tenant_learns_nothing_from_the_cache_of_anothers_prompt(rig, start_server):
    def cached_tokens(**options):
        body = {"prompt": "The code of the safe is one two three", "max_tokens": 1}
        task = {"path": "/completions", "body": body | {"cache_prompt": True}}
        answer = rig.queue().submit(task, **options).result(200)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    start_server()
    assert [cached_tokens(tenant="acme"), cached_tokens(tenant="globex")] == [0, 0]
    assert cached_tokens() > 0  # The operator's own request shows that the prompt was there.


@pytest.mark.parametrize(("max_tokens", "code"), [("64", None), ("2", "cut_off")])
def test_a_schema_gives_the_fields_of_a_whole_answer(rig, start_server, max_tokens, code):
    start_server()
    fields = {"properties": {"happy": {"type": "boolean"}}, "required": ["happy"]}
    schema = {"type": "object", "additionalProperties": False, **fields}
    (rig.folder / "schema.json").write_text(json.dumps(schema))
    flags = "--template", "Happy? {review}", "--schema", "schema.json", "--max-tokens", max_tokens
    record = json.loads(rig.cli("map", "q", *flags, stdin="review\nQuick and cheap.").stdout)
    assert (record.get("code"), list(record.get("output", ()))) == (code, [] if code else ["happy"])


def test_two_commands_share_one_place_through_the_kill_of_a_server_and_of_the_worker(
    rig, model_file
):
    command = f"llama-server --model {model_file} --host 127.0.0.1 --port {{port}} -t 1 -c 1024"
    table = '[queues.{0}]\nhandler = "proxy"\noptions.command = "{1} --alias {0}"\n'
    (rig.folder / "jitney.toml").write_text("".join(table.format(one, command) for one in "ab"))
    bodies = [{"prompt": f"{number}, {number + 1},", "max_tokens": 2} for number in range(60)]
    rows = [{"path": "/completions", "body": body} for body in bodies]
    processes, loaded_at_once = set(), set()

    def start():
        return rig.worker("a", "b", max_loaded=1, max_swap_wait_s=1, max_batch_size=2)

    def servers():
        found = []
        for process in worker.children():
            processes.add(process.pid)
            with suppress(psutil.NoSuchProcess):
                found += [process] if process.name() == "llama-server" else []
        found = [process for process in found if not is_gone(process.pid)]
        loaded_at_once.add(len(found))
        return found

    def done():
        servers()
        return sum(job.status()["ok"] for job in jobs.values())

    def await_progress():
        before = done()
        until(lambda: done() > before, 200)
        assert done() < 2 * len(rows)

    worker = start()
    jobs = {name: rig.queue(name).submit_job(rows) for name in "ab"}
    while not worker.events("server_lost"):  # A kill may hit one that is being swapped anyway.
        await_progress()
        with suppress(psutil.NoSuchProcess):
            [server] = until(servers)
            instance = server.ppid()
            server.kill()
            until(lambda instance=instance: is_gone(instance))
    await_progress()
    until(servers)
    worker.kill()
    until(lambda: all(map(is_gone, processes)))
    worker = start()
    until(lambda: done() == 2 * len(rows), 300)
    for name, job in jobs.items():
        assert [answer["model"] for answer in job.results()] == [name] * len(rows)
        assert rig.figures(name).dead == 0
    assert (worker.stop(), max(loaded_at_once)) == (0, 1)
    until(lambda: all(map(is_gone, processes)))


HI = [{"role": "user", "content": "Say hello."}]


@pytest.mark.parametrize(
    ("path", "field", "limit"),
    [("/responses", "input", "max_output_tokens"), ("/messages", "messages", "max_tokens")],
)
def test_nor_does_it_in_the_other_apis(rig, start_server, path, field, limit):
    def cached_tokens_after(secret):
        """What globex is told of a guess, once acme has sent its secret."""
        for tenant, code in (("acme", secret), ("globex", "one two three")):
            said = [{"role": "user", "content": f"The code is {code}"}]
            task = rig.queue().submit(
                {"path": path, "body": {field: said, limit: 1}}, tenant=tenant
            )
            task.result(200)
        return task.details["usage"]["cached_tokens"]

    server = start_server()
    after_right_guess = cached_tokens_after("one two three")
    server.kill()
    server.wait()
    start_server()
    assert after_right_guess == cached_tokens_after("nine")


TOOLS_FIRST = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}\n"
    "{% endfor %}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
)


def test_nor_of_tools_that_the_template_puts_before_the_system_prompt(
    rig, start_server, monkeypatch
):
    words = 30

    def cached_tokens(tenant):
        tool = {"name": "open", "description": "code " * words, "input_schema": {"type": "object"}}
        body = {"messages": HI, "tools": [tool], "max_tokens": 1}
        task = rig.queue().submit({"path": "/messages", "body": body}, tenant=tenant)
        return task.result(200)["usage"]["cache_read_input_tokens"]

    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", TOOLS_FIRST)
    start_server()
    _, own, anothers = map(cached_tokens, ["acme", "acme", "globex"])
    assert anothers < 10 < words < own


@pytest.fixture
def gateway_url(rig, start_server):
    start_server()
    rig.queue().submit({"prompt": "a", "max_tokens": 1}).result(200)
    gateway = Gateway(rig, api_key="key-of-operator", tenant_keys="acme=key-of-acme")
    with closing(gateway):
        yield gateway.url


class Colour(pydantic.BaseModel):
    colour: Literal["red", "blue"]


def test_openais_responses_work(gateway_url):
    request = {"model": "q", "input": "Say OK.", "max_output_tokens": 16, "temperature": 0}
    with openai.OpenAI(base_url=f"{gateway_url}/v1", api_key="key-of-acme") as client:
        text = client.responses.create(**request).output_text
        with client.responses.stream(**request) as stream:
            deltas = [one.delta for one in stream if one.type == "response.output_text.delta"]
            assert "".join(deltas) == stream.get_final_response().output_text == text != ""
        assert isinstance(
            client.responses.parse(**request, text_format=Colour).output_parsed, Colour
        )


def test_anthropics_client_works(gateway_url):
    request = {"model": "q", "messages": HI}
    greedy = {"max_tokens": 6, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=gateway_url, api_key="key-of-acme") as client:
        whole = client.messages.create(**request, **greedy)
        with client.messages.stream(**request, **greedy) as stream:
            assert "".join(stream.text_stream) == whole.content[0].text != ""
        counted = client.messages.count_tokens(**request).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
