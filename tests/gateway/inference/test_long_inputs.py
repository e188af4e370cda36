"""OpenAI's stock client with texts that are too long for the default embedding model."""

import json

import numpy as np
import openai
import pytest

from support.waiting import until

CONFIG = """
[queues.embed]
handler = "embed"

[queues.documents]
handler = "embed"
options = { long_text = "split" }
"""
TEXTS = ["The bus is late.", "A shared taxi leaves when it is full. " * 30, "Pay in cash."]
QUEUES = pytest.mark.parametrize("queue", ["embed", "documents"])


@pytest.fixture(scope="module")
def stock(shared, start_gateway):
    (shared.folder / "jitney.toml").write_text(CONFIG)
    worker = shared.worker("embed=embed", "documents=embed", wait=False)
    gateway = start_gateway()
    worker.await_serving(2)
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@QUEUES
def test_a_long_input_is_refused_by_its_index(stock, queue):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is too long.*long_text") as error:
        stock.embeddings.create(model=queue, input=TEXTS)
    assert (error.value.code, error.value.param) == ("context_length_exceeded", "input.1")


def test_the_refusal_names_the_tokens_and_the_limit(stock):
    with pytest.raises(openai.BadRequestError, match="272 tokens, and the model reads at most 256"):
        stock.embeddings.create(model="embed", input=TEXTS[1])


@QUEUES
def test_a_batch_names_the_long_input_too(stock, queue):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings"}
    line["body"] = {"model": queue, "input": TEXTS}
    file = stock.files.create(file=json.dumps(line).encode(), purpose="batch")
    batch = stock.batches.create(
        input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
    )
    errors = until(lambda: stock.batches.retrieve(batch.id).error_file_id)
    response = stock.files.content(errors).json()["response"]
    assert response["status_code"] == 400
    error = response["body"]["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input.1")


@QUEUES
def test_truncate_is_a_parameter_and_shows_in_usage(stock, queue):
    answer = stock.embeddings.create(model=queue, input=TEXTS, extra_body={"long_text": "truncate"})
    assert [len(item.embedding) for item in answer.data] == [384] * 3
    assert (answer.usage.truncated, answer.usage.prompt_tokens) == (1, 7 + 256 + 6)


def test_a_queue_that_splits_gives_one_vector_for_a_text_that_fits(stock):
    plain, split = (
        [item.embedding for item in stock.embeddings.create(model=queue, input=TEXTS[::2]).data]
        for queue in ("embed", "documents")
    )
    np.testing.assert_allclose(split, plain, atol=1e-5)


def test_split_is_no_parameter_of_the_route(stock):
    with pytest.raises(openai.BadRequestError, match="long_text: this route gives one vector"):
        stock.embeddings.create(model="embed", input="x", extra_body={"long_text": "split"})


def test_long_text_is_no_part_of_the_model_version(shared, stock):
    tasks = [shared.queue(name).submit("x") for name in ("embed", "documents")]
    for task in tasks:
        task.result(60)
    assert tasks[0].details["model_version"] == tasks[1].details["model_version"]
