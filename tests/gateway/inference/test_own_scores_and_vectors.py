"""The routes for embeddings and reranking, in front of a user's own handlers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.waiting import until

HANDLERS = """
def vectors(texts):
    return [[float(text), 1.0] for text in texts]

def rank(requests):
    return [[{"index": 0, "score": float(one["documents"][0])}] for one in requests]
"""


@pytest.fixture(scope="module")
def web(shared, start_gateway):
    (shared.folder / "own.py").write_text(HANDLERS)
    shared.worker("vectors=own:vectors", "rank=own:rank")
    return start_gateway().client()


@pytest.mark.parametrize("number", ["nan", "-inf", "1e39"])
def test_a_vector_that_float32_cannot_hold_is_no_success(web, number):
    answer = web.post("/v1/embeddings", json={"model": "vectors", "input": ["1", number]})
    assert (answer.status_code, answer.json()["error"]["code"]) == (502, "invalid_output")
    assert "input[1]" in answer.json()["error"]["message"]


def test_a_score_of_nan_is_no_success(web):
    answer = web.post("/v2/rerank", json={"model": "rank", "query": "q", "documents": ["nan"]})
    assert (answer.status_code, answer.json()["error"]["code"]) == (502, "invalid_output")


def test_a_rank_field_that_is_no_text_is_refused_by_name(web):
    body = {"model": "rank", "query": "q", "documents": ["1", {"text": ["a"]}]}
    error = web.post("/v1/rerank", json=body).json()["error"]
    assert error["message"] == "the field 'text' of documents[1] must be a text"


def test_long_text_is_refused_by_name(web):
    body = {"model": "vectors", "input": "1", "long_text": "truncate"}
    error = web.post("/v1/embeddings", json=body).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", "long_text")


@pytest.mark.parametrize(("given", "priority"), [(0, "normal"), (5, "low")])
def test_coheres_priority_is_applied(shared, web, given, priority):
    body = {"model": "rank", "query": "q", "documents": ["1"], "priority": given}
    shared.cli("queue", "pause", "rank")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(web.post, "/v2/rerank", json=body)
        try:
            listed = until(lambda: shared.cli("task", "list", "rank").stdout)
        finally:
            shared.cli("queue", "resume", "rank")
    assert (json.loads(listed)["priority"], answer.result().status_code) == (priority, 200)
