"""An answer or a batch under /v1 holds one model version where its queue refuses to mix."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import openai
import pytest

from jitney.base.records import Ending, Run
from jitney.base.values import codec
from jitney.broker.consumer import steps
from jitney.gateway.inference.reruns import MAX_KEPT_BYTES, MAX_RERUNS, KeptInputs
from support.hand import Hand, inputs
from support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of completions.

_NUMBERS = count()


class Model(Hand):
    """The worker of a queue of its own. A vector is its version and its text's length."""

    def __init__(self, rig, mixed_versions="refuse"):
        super().__init__(rig.url, queue=f"m{next(_NUMBERS)}", mixed_versions=mixed_versions)
        self.pull()

    def serve_as(self, *versions, text=None):
        """Wait for a task for each version, and answer it."""
        for version in versions:
            (task,) = until(lambda: self.pull(1))
            output = text or [version, len(*inputs([task]))]
            run = Run("w/0", 0.0, 0.0, 1, f"v{version}", self.settings.refuses_mixed_versions)
            self.report(steps.finish([Ending(task, codec.encode(output), run)]))


@pytest.fixture(scope="module")
def client(start_gateway):
    with openai.OpenAI(base_url=f"{start_gateway().url}/v1", api_key="-", max_retries=0) as client:
        yield client


def embed(client, model, *versions, texts=("a", "bb", "ccc")):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client.embeddings.create, model=model.queue, input=texts, timeout=60)
        model.serve_as(*versions)
    return [one.embedding for one in answer.result().data]


def test_a_request_is_run_again_whole(shared, client):
    model = Model(shared)
    assert embed(client, model, 1, 2, 2, 2, 2, 2) == [[2, 1], [2, 2], [2, 3]]
    shared.assert_drained(model.queue)


def test_a_request_runs_once_where_versions_may_mix(shared, client):
    assert embed(client, Model(shared, "allow"), 1, 2, 2) == [[1, 1], [2, 2], [2, 3]]


def test_a_request_that_meets_a_change_at_every_run_is_to_be_sent_again(shared, client):
    with pytest.raises(openai.InternalServerError, match="from v1 to v2") as refused:
        embed(client, Model(shared), *[1, 2, 2] * (1 + MAX_RERUNS))
    assert (refused.value.status_code, refused.value.code) == (503, "model_version_changed")
    assert refused.value.response.headers["retry-after"]


def test_inputs_are_kept_only_while_there_is_room():
    kept, half = KeptInputs(), ["x" * (MAX_KEPT_BYTES // 4)] * 2
    kept.keep("first", half)
    kept.keep("second", half)
    kept.drop("first")
    kept.keep("third", half)
    assert [len(kept.of(request)) for request in ("first", "second", "third")] == [0, 0, 2]


def test_a_stream_of_several_prompts_ends_with_an_error(shared, client):
    model = Model(shared)

    def stream():
        return list(client.completions.create(model=model.queue, prompt=["a", "b"], stream=True))

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        model.serve_as(1, 2, text={"text": "hi", "finish_reason": "stop"})
    with pytest.raises(openai.APIError, match="from v1 to v2"):
        streaming.result()


def test_a_batch_fails_and_keeps_the_answers_of_its_version(shared, client):
    model = Model(shared)
    request = {"method": "POST", "url": "/v1/embeddings", "body": {"model": model.queue}}
    request["body"]["input"] = ["a", "bb"]
    lines = "".join(json.dumps(request | {"custom_id": name}) + "\n" for name in ("old", "split"))
    file = client.files.create(file=lines.encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
    )
    model.serve_as(1, 1, 1, 2)
    until(lambda: client.batches.retrieve(batch.id).status == "failed")
    batch = client.batches.retrieve(batch.id)
    assert "from v1 to v2" in batch.errors.data[0].message
    files = (client.files.content(one) for one in (batch.output_file_id, batch.error_file_id))
    assert [json.loads(one.text)["custom_id"] for one in files] == ["old", "split"]
