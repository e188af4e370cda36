"""The cache, through the gateway and before another server."""

from contextlib import closing

from support.openai_server import OpenAIServer


def test_a_tenants_request_is_answered_from_its_own_results_only(shared, gateway):
    shared.worker("once=own:vectors", cache_ttl_s=600)

    def ask(key):
        web = gateway.client(key)
        answer = web.post("/queues/once/tasks", json={"input": "abc"}, params={"wait": 60}).json()
        return answer["output"], answer["cached"]

    answers = map(ask, ["key-of-acme", "key-of-globex", "key-of-acme"])
    assert list(answers) == [([3, 0.5], False), ([3, 0.5], False), ([3, 0.5], True)]


def test_proxy_asks_its_server_again_for_a_sampled_answer(shared):
    with closing(OpenAIServer(shared, "requests")) as server:
        server.start()
        shared.worker("far=proxy", option=f"url={server.url}", cache_ttl_s=600)
        queue = shared.queue("far")
        for temperature, hits in [(0, 2), (1, 0)]:
            tasks = queue.submit_many([{"prompt": "fine", "temperature": temperature}] * 3)
            assert all(task.result(60) for task in tasks)
            assert sum(task.details["cached"] for task in tasks) == hits
