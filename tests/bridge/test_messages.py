"""A request as it lies in Redis while its task waits."""

import json

from jitney.bridge.messages import read_request


def test_a_request_that_0_2_0_stored_still_gives_an_error_callback_its_call():
    call = {"task": "shout", "args": ["a"], "kwargs": {}}
    stored = {"errbacks": [{"task": "report", "jitney_call": call}]}
    context = read_request(json.dumps(stored).encode()).for_context()
    assert {name: context[name] for name in call} == call
    assert context["errbacks"] == [{"task": "report"}]
