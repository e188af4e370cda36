"""The stock openai package, and the manual's examples, against real models."""

import ast
import base64
import json
from pathlib import Path
from typing import Literal

import numpy as np
import openai
import pyarrow.parquet as pq
import pydantic
import pytest

from support.manual import follow
from support.media import speak
from support.programs import needs
from support.scraping import get
from support.servers import free_port
from support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of completions.

TEXTS = ["hello", "The bus is late again.", "東京 " * 127]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def gateway(shared, start_gateway):
    shared.worker("embed=embed", "generate=generate", max_cache_tokens=16384)
    return start_gateway()


@pytest.fixture(scope="module")
def stock(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def generate(shared, **request):
    return shared.queue("generate").submit(request).result(120)


def counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.completion_tokens


def test_embeddings_equal_the_python_clients(shared, stock):
    expected = np.stack(list(shared.queue("embed").map(TEXTS)))
    for form in (openai.omit, "float", "base64"):
        answer = stock.embeddings.create(model="embed", input=TEXTS, encoding_format=form)
        vectors = [item.embedding for item in answer.data]
        if form == "base64":
            vectors = [np.frombuffer(base64.b64decode(text), "<f4") for text in vectors]
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == 3 + 8 + 256


def test_completions_equal_the_python_clients_at_openais_defaults(shared, stock):
    expected = generate(shared, prompt="Once upon a time", temperature=1, max_tokens=16, seed=7)
    answer = stock.completions.create(model="generate", prompt="Once upon a time", seed=7)
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == (expected["text"], expected["finish_reason"])
    assert counts(answer.usage) == (expected["prompt_tokens"], expected["output_tokens"])


def test_several_prompts_stream_under_their_own_indices(shared, stock):
    prompts, texts = ["One, two,", "Monday, Tuesday,"], ["", ""]
    request = {"model": "generate", "prompt": prompts, "max_tokens": 3, "top_p": 0}
    for chunk in stock.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [generate(shared, prompt=prompt, max_tokens=3)["text"] for prompt in prompts]


def test_chat_equals_the_python_clients_streamed_and_not(shared, stock):
    expected = generate(shared, messages=CHAT, stop=".")
    request = {"model": "generate", "messages": CHAT, "temperature": 0, "stop": "."}
    with stock.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert len(pieces) > 1
    for answer in (streamed, stock.chat.completions.create(**request)):
        [choice] = answer.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected["text"])
        assert choice.finish_reason == "stop"
        assert counts(answer.usage) == (expected["prompt_tokens"], expected["output_tokens"])

    more = [*CHAT, choice.message, {"role": "user", "content": [{"type": "text", "text": "Why?"}]}]
    again = stock.chat.completions.create(model="generate", messages=more, max_completion_tokens=1)
    assert again.usage.completion_tokens == 1
    assert again.usage.prompt_tokens_details.cached_tokens >= 16


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_the_model_refuses_is_a_bad_request(stock, stream):
    with pytest.raises(openai.BadRequestError, match="the prompt is empty"):
        stock.completions.create(model="generate", prompt="", stream=stream)


@pytest.mark.parametrize("words", [9000, 10**6], ids=["tokens", "characters"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_gets_openais_code_and_words(stock, stream, words):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as refused:
        stock.completions.create(model="generate", prompt="a " * words, stream=stream)
    assert refused.value.code == "context_length_exceeded"
    assert "prompt is too long" in refused.value.message  # LangChain goes by these words.


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    continent: Literal["Europe", "Asia"]
    is_capital: bool | None


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # openai, of its own parsed message.
def test_response_format_in_both_forms(stock):
    request = {"model": "generate", "messages": CHAT, "temperature": 0, "max_tokens": 40}
    message = stock.chat.completions.parse(**request, response_format=City).choices[0].message
    assert message.content == message.parsed.model_dump_json()
    with stock.chat.completions.stream(**request, response_format=City) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed

    request |= {"messages": [*CHAT, message, *CHAT], "response_format": {"type": "json_object"}}
    [choice] = stock.chat.completions.create(**request).choices
    assert isinstance(json.loads(choice.message.content), dict)

    unique = {"name": "list", "schema": {"type": "array", "uniqueItems": True}}
    request["response_format"] = {"type": "json_schema", "json_schema": unique}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        stock.chat.completions.create(**request)


def test_a_chats_logprobs_and_sampling_equal_the_python_clients_streamed_and_not(shared, stock):
    same = {"messages": CHAT, "max_tokens": 5, "temperature": 2, "seed": 3, "presence_penalty": 1}
    same |= {"frequency_penalty": 0.5, "logit_bias": {"504": -100}}
    extra = {"top_k": 3, "repetition_penalty": 1.5}
    expected = generate(shared, **same, **extra, logprobs=2)["logprobs"]
    request = same | {"model": "generate", "logprobs": True, "top_logprobs": 2, "extra_body": extra}
    with stock.chat.completions.stream(**request) as stream:
        pieces = [event.content for event in stream if event.type == "logprobs.content.delta"]
        streamed = stream.current_completion_snapshot
    assert len(pieces) > 1
    for answer in (streamed, stock.chat.completions.create(**request)):
        [choice] = answer.choices
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
        for entry, own in zip(choice.logprobs.content, expected, strict=True):
            pairs = zip([entry, *entry.top_logprobs], [own, *own["top_logprobs"]], strict=True)
            for one, other in pairs:
                assert (one.token, one.bytes) == (other["token"], other["bytes"])
                assert one.logprob == pytest.approx(other["logprob"], abs=1e-3)


def test_a_completions_logprobs_streamed_and_not(stock):
    request = {"model": "generate", "prompt": "1, 2, 3,", "temperature": 0, "logprobs": 2}
    request |= {"stop": "5", "extra_body": {"regex": r"( \d,)+"}}
    [whole] = stock.completions.create(**request).choices
    assert (whole.text, whole.logprobs.tokens) == (" 4, ", [" ", "4", ",", " ", "5"])
    assert whole.logprobs.text_offset == [0, 1, 2, 3, 4]
    assert [max(top.values()) for top in whole.logprobs.top_logprobs] == (
        whole.logprobs.token_logprobs
    )
    chunks = stock.completions.create(**request, stream=True)
    pieces = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    for name in ("tokens", "text_offset"):
        assert [one for piece in pieces for one in getattr(piece, name)] == (
            getattr(whole.logprobs, name)
        )


def test_closing_a_stream_cancels_its_sequence(shared, stock):
    request = {"model": "generate", "prompt": "1, 2, 3, 4,", "max_tokens": 8000, "temperature": 0}
    with stock.completions.create(**request, stream=True) as stream:
        next(stream)
        until(lambda: shared.figures("generate").running == 1)
    until(lambda: shared.figures("generate").running == 0)
    until(lambda: shared.consumers("generate") == {"w0/0": 32})


def in_a_batch(stock, url, body):
    """The answer to one request, and its batch's usage."""
    line = {"custom_id": "a", "method": "POST", "url": url, "body": body}
    file = stock.files.create(file=json.dumps(line).encode(), purpose="batch")
    made = stock.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    output_id = until(lambda: stock.batches.retrieve(made.id).output_file_id)
    answer = stock.files.content(output_id).json()["response"]["body"]
    return answer, stock.batches.retrieve(made.id).usage


def test_a_batch_gives_the_text_and_the_usage_of_the_chat_route(stock):
    body = {"model": "generate", "messages": CHAT, "temperature": 0, "max_tokens": 4}
    body |= {"response_format": {"type": "json_object"}, "logprobs": True, "top_logprobs": 2}
    answer, usage = in_a_batch(stock, "/v1/chat/completions", body)
    (choice,), direct = answer["choices"], stock.chat.completions.create(**body)
    assert choice["message"]["content"] == direct.choices[0].message.content
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 2
    assert (usage.input_tokens, usage.output_tokens) == counts(direct.usage)


def test_a_batch_gives_the_vectors_of_the_embeddings_route(stock):
    body = {"model": "embed", "input": TEXTS, "dimensions": 8, "prompt": "query: "}
    body["long_text"] = "truncate"
    answer, usage = in_a_batch(stock, "/v1/embeddings", body)
    direct = stock.post("/embeddings", body=body, cast_to=object)
    vectors = [[item["embedding"] for item in one["data"]] for one in (answer, direct)]
    np.testing.assert_allclose(*vectors, atol=1e-5)
    assert (len(vectors[0][0]), usage.total_tokens) == (8, direct["usage"]["total_tokens"])


def test_the_page_on_embeddings(shared, gateway):
    with follow("embed.md", shared) as page:
        page.sh("jitney worker embed")
        request = json.loads(page.text('"dimensions"'))
        assert shared.queue("embed").submit(request).result(60).shape == (256,)
        page.sh("jitney worker rerank")
        then = "print(vector.shape, vector.dtype, [one['index'] for one in ranking])"
        assert page.python("A shared taxi", "ranking", then=then) == "(384,) float32 [1, 0]\n"

        Path("notes").mkdir()
        Path("notes/fares.txt").write_text("Pay the driver in cash.")
        last = "Guide dogs are always welcome."
        Path("notes/rules.txt").write_text("It leaves when full.\r\n" * 60 + f"\r\n{last}")
        page.sh("long_text=split")
        nearest = page.python("parts.parquet")
        assert nearest.startswith("rules.txt It leaves")
        assert nearest.endswith(f"{last}\n")


def test_the_page_on_generation(shared, gateway):
    with follow("generation.md", shared) as page:
        page.sh("jitney worker generate")
        printed = page.python("capital of France", "json_schema")
        call, answer = page.python("tool_choice").split("\n", 1)
    assert "Paris" in printed
    assert (call, "21" in answer) == ("get_weather {'city': 'Paris'}", True)
    assert ast.literal_eval(printed.splitlines()[-1]).keys() == {"city", "is_capital"}


@needs("curl")
@needs("node")
def test_the_page_on_the_gateway(shared, gateway):
    Path("cat.jpg").write_bytes(b"a cat")
    Path("own.py").write_text(
        "def sizes(files): return [len(file) for file in files]\n"
        "def rank(requests): return [[{'index': 0, 'score': 0.5}] for _ in requests]"
    )
    shared.worker("images=own:sizes", "ranks=own:rank", cwd=Path.cwd())
    port = free_port()  # For the gateway with keys, which stays on loopback here.
    swaps = {
        'model="rerank"': 'model="ranks"',
        "--host 0.0.0.0": f"--port {port}",
        "KEY=...": "KEY=first",
        "acme=...,globex=...": "acme=second,globex=third",
    }
    with follow("gateway.md", shared, swaps) as page:
        page.sh("jitney worker embed generate")
        [answer] = map(json.loads, page.sh("queues/embed/tasks"))
        assert (len(answer["output"]), answer["usage"]) == (384, {"prompt_tokens": 3})
        assert json.loads(page.sh("@cat.jpg")[0])["output"] == len("a cat")

        printed = page.run("node --input-type=module", stdin=page.text("await fetch"))
        assert printed == generate(shared, prompt="Once upon a time", max_tokens=8)["text"]

        phrases = "stream=True", "client.responses", "X-Jitney-Priority", "client.batches", "cohere"
        then = "bulk.embeddings.create(model='embed', input='late')"
        printed = page.python(*phrases, given="texts = ['At noon.']", then=then)
        reply = generate(shared, messages=CHAT, max_tokens=8)["text"]
        assert printed == f"384\n{reply}{reply}\nbus\ntram\n"

        lines = map(json.loads, page.logs[1].read_text().split("\n")[:-1])
        logged = next(line for line in lines if line["event"] == "request")
        assert logged.keys() == json.loads(page.text('"duration_ms"')).keys()

        page.sh("JITNEY_TENANT_KEYS")
        assert get(port, "/v1/models")[0] == 401


def test_the_page_on_files(shared, gateway):
    texts = ["Quick and cheap.", "It never came.", "hello", "world"]
    expected = np.stack(list(shared.queue("embed").map(texts)))
    with follow("map.md", shared) as page:
        page.sh("printf")
        np.testing.assert_allclose(np.load("vectors.npy"), expected[:2], atol=1e-5, strict=True)
        table = pq.read_table("vectors.parquet").flatten().to_pydict()
        np.testing.assert_allclose(table["output"], expected[:2], atol=1e-5)
        assert table["keep.id"] == ["1", "2"]
        records = map(json.loads, Path("vectors.jsonl").read_text().splitlines())
        np.testing.assert_allclose([one["output"] for one in records], expected[2:], atol=1e-5)

        page.sh("--retry-failed")
        assert pq.read_table("vectors.parquet").flatten().to_pydict() == table

        page.sh("--template")
        moods = pq.read_table("moods.parquet").flatten()
        assert (moods["output.happy"].type, moods["output.happy"].null_count) == ("bool", 0)

        Path("vectors.npy").unlink()
        own_worker, own_handler = page.take("--handler")
        page.run(own_worker)
        np.testing.assert_allclose(np.load("vectors.npy"), expected[:2], atol=1e-5)

        Path("handlers.py").write_text("def Sentiment(texts): return [t.upper() for t in texts]")
        Path("reviews.csv").write_text("id;Review\n1;Quick and cheap.\n2;It never;came.\n")
        assert page.run(f"{own_handler} --keep id || [ $? = 3 ]") == page.text('"bad_row"')


@needs("espeak-ng")
def test_the_page_on_pipelines(rig):
    Path("call.mp3").write_bytes(speak("Hello, how are you today?"))
    with follow("pipeline.md", rig, {"whisper-small": "whisper-tiny"}) as page:
        page.sh("names=pipeline")
        entities, speech = map(ast.literal_eval, page.python("Ada Lovelace").splitlines())
    assert [entity["word"] for entity in entities] == ["Ada Lovelace", "London"]
    assert "how are you" in speech["text"].lower()
