"""A pydantic model's values reach the handler and come back, whichever way the task is sent."""

import json

import pytest

from support.aliased import Query
from support.celery_rig import CeleryRig

OTHERS = {"site": "https://example.com/a", "folder": "/data", "key": "word"}
SENT = {"topK": 5, "page_size": 7} | OTHERS
DOUBLED = {"topK": 10, "pageSize": 14} | OTHERS
TWICE_DOUBLED = {"topK": 20, "pageSize": 28} | OTHERS


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    rig = CeleryRig(tmp_path_factory.mktemp("aliased"))
    rig.bridged("q=support.aliased:double", "next=support.aliased:double")
    yield rig
    rig.close()


def test_the_python_client(served):
    assert served.queue().submit(Query(**SENT)).result(60) == DOUBLED


def test_map_and_a_job(served):
    queue, inputs = served.queue(), [Query(**SENT), SENT]
    assert list(queue.map(inputs)) == list(queue.submit_job(inputs).results()) == [DOUBLED] * 2


def test_a_chain(served):
    assert served.queue().submit(Query(**SENT), then=["next"]).result(60) == TWICE_DOUBLED


def test_a_chain_in_json_by_xadd(served):
    served.xadd(input=json.dumps(SENT), then='["next"]')
    assert json.loads(served.results(1)[0]["output"]) == TWICE_DOUBLED


def test_http(served, start_gateway):
    answer = start_gateway(served).client().post("/queues/q/tasks?wait=60", json={"input": SENT})
    assert answer.json()["output"] == DOUBLED


def test_celery(served):
    assert served.producer().send_task("double", [SENT], queue="q").get(60) == DOUBLED
