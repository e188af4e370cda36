import os
import re

import pytest

from jitney import TaskCancelled, TaskFailed, TaskRejected
from support.rig import Counts
from support.scraping import metric
from support.servers import free_port
from support.usage import usage_of
from support.waiting import until

MODEL = "distilbert/distilgpt2"
STORY = "Once upon a time, in a small town by the sea, there lived an old driver who "
# A sequence that may fill this, and has no end token, outlasts the time limit of a test.
CONTEXT = 2**19

# As sitecustomize.py: once the process has loaded the engine, it hangs on the 21st token.
HANG = """
import sys, threading

def hook(event, arguments):
    if event == "import" and arguments[0] == "jitney.models.generation.fallback":
        from jitney.models.generation.completion import Completion
        push = Completion.push

        def push_or_hang(self, token):
            if len(self.output) == 20:
                open("hung", "w").close()
                threading.Event().wait()
            push(self, token)

        Completion.push = push_or_hang

sys.addaudithook(hook)
"""

# As sitecustomize.py: the first instance runs out of memory on every pass after its 10th.
LEAK = """
import itertools, os, sys

def hook(event, arguments):
    runner = getattr(sys.modules.get("jitney.models.generation.paged.runner"), "PagedRunner", None)
    if event == "import" and runner and not os.path.exists("leaking"):
        os.mkdir("leaking")
        add, passes = runner.add, itertools.count()

        def add_and_leak(self, completion, forwards={}):
            forward = forwards.setdefault(self, self._forward)
            self._forward = lambda pieces: forward(pieces) if next(passes) < 10 else bytes(2**60)
            add(self, completion)

        runner.add = add_and_leak

sys.addaudithook(hook)
"""


def serve(rig, **settings):
    return rig.worker("q=generate", **{"model": MODEL, "max_cache_tokens": 4096} | settings)


def save_language_model(*args, **options):
    from support import tiny_models  # Collecting must not import torch.

    return tiny_models.save_language_model(*args, **options)


def test_sequences_join_leave_stream_and_fail_one_by_one(rig):
    port = free_port()
    model = save_language_model(
        rig.folder / "model", "llama", max_position_embeddings=CONTEXT, eos_token_id=[]
    )
    serve(rig, model=model, max_cache_tokens=2 * CONTEXT, max_batch_size=2, metrics_port=port)
    queue = rig.queue()
    assert rig.consumers() == {"w0/0": 2}
    endless = {"prompt": STORY, "max_tokens": CONTEXT, "temperature": 1, "seed": 1}
    long = queue.submit(endless, stream=True)
    next(long.stream())
    until(lambda: rig.consumers() == {"w0/0": 1})

    request = {"prompt": STORY, "max_tokens": 6}
    short = queue.submit(request, stream=True)
    output = short.result(60)
    assert "".join(short.stream()) == output["text"]
    assert (output["finish_reason"], output["output_tokens"], output["cached_tokens"]) == (
        "length",
        6,
        64,
    )
    assert short.details["usage"]["prompt_tokens"] == output["prompt_tokens"]
    assert short.details["batch_size"] == 2
    for apart in (queue.submit(request, tenant="t"), queue.submit(request | {"cache_salt": "s"})):
        assert apart.result(60) == output | {"cached_tokens": 0}
    for bad, cause in [
        ("", "prompt is empty"),
        ("x" * CONTEXT, f"context is {CONTEXT}"),
        (request | {"max_tokens": 0}, "at least 1"),
        (request | {"colour": 1}, "'colour' is unknown"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "no chat template"),
    ]:
        with pytest.raises(TaskFailed, match=cause):
            queue.submit(bad).result(60)

    second, waiting = queue.submit_many([endless, request])
    until(lambda: rig.consumers() == {"w0/0": 0})
    until(
        lambda: rig.counts() == Counts(waiting=1, running=2),
        what="the worker to pull only what fits",
    )
    assert metric(port, "cache_blocks") == 2 * CONTEXT // 16 > metric(port, "cache_blocks_used") > 0
    assert metric(port, "tokens_total", kind="cached") == 64
    assert long.cancel()
    assert waiting.result(60)["text"] == output["text"]
    assert second.cancel()
    with pytest.raises(TaskCancelled):
        list(long.stream())
    until(lambda: rig.consumers() == {"w0/0": 2})
    until(lambda: metric(port, "cache_blocks_used") == 0, what="cancelling to free the blocks")
    rig.assert_drained()


def test_a_stream_that_is_cancelled_has_used_its_tokens(rig):
    model = save_language_model(
        rig.folder / "model", "llama", max_position_embeddings=CONTEXT, eos_token_id=[]
    )
    serve(rig, model=model, max_cache_tokens=CONTEXT, tenant_token_budgets="a=2")
    queue = rig.queue()
    endless = {"prompt": STORY, "max_tokens": CONTEXT, "temperature": 1, "seed": 1}
    task = queue.submit(endless, stream=True, tenant="a")
    next(task.stream())
    assert task.cancel()
    until(lambda: (used := usage_of(rig.url).get("a")) and used.output_tokens)
    with pytest.raises(TaskRejected, match="budget of 2 tokens"):
        queue.submit("Once", tenant="a").result(60)


def test_the_cache_reuses_only_what_is_greedy_or_has_a_seed(rig):
    serve(rig, model=save_language_model(rig.folder / "model", "llama"), cache_ttl_s=600)
    queue = rig.queue()
    for sampling, hits in [({}, 2), ({"temperature": 1, "seed": 1}, 2), ({"temperature": 1}, 0)]:
        tasks = queue.submit_many([{"prompt": "Once", "max_tokens": 8} | sampling] * 3)
        texts = {task.result(60)["text"] for task in tasks}
        assert (sum(task.details["cached"] for task in tasks), len(texts)) == (hits, 3 - hits)
        assert all("sampled" not in task.details["usage"] for task in tasks)


def test_after_a_worker_dies_mid_stream_the_reader_sees_no_repeat_and_no_gap(rig, monkeypatch):
    (rig.folder / "hang").mkdir()
    (rig.folder / "hang" / "sitecustomize.py").write_text(HANG)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(rig.folder / "hang"), prepend=os.pathsep)
        victim = serve(rig, name="victim", lease_s=3, wait=False)
    heir = serve(rig, name="heir", enable_prefix_aware_scheduling=True)
    victim.await_serving()
    until(lambda: "victim/0" in rig.consumers())
    queue = rig.queue()
    request = {"prompt": "The driver said", "max_tokens": 70, "temperature": 0.8, "seed": 7}
    held = request | {"regex": r"( [a-z]{1,3}){22}\.", "max_tokens": 90}
    queue.submit(held | {"max_tokens": 1}, instance="victim/0").result(120)  # It compiles.
    task, other = queue.submit_many(
        [request, held], stream=True, instance="victim/0", reply_to="me"
    )
    chunks, held_chunks = task.stream(), other.stream()
    read, held_read = ([next(one) for _ in range(5)] for one in (chunks, held_chunks))
    until(lambda: (rig.folder / "hung").exists(), what="the victim to stop mid-stream")
    victim.kill()
    read += chunks
    held_read += held_chunks

    assert heir.events("worker_dead")[0]["reclaimed"] == 2
    assert "".join(held_read) == other.result()["text"]
    assert re.fullmatch(held["regex"], other.result()["text"])
    assert "".join(read) == task.result()["text"] == queue.submit(request).result(120)["text"]
    assert (task.details["instance"], task.result()["output_tokens"]) == ("heir/0", 70)
    replies = rig.results(len(read) + len(held_read) + 2, "me")
    *published, final = (one for one in replies if one["id"] == task.id)
    assert [int(one["seq"]) for one in published] == list(range(len(read)))
    assert final["status"] == "ok"
    rig.assert_drained()


def test_sequences_resume_on_the_replacement_of_an_instance_that_has_leaked(rig, monkeypatch):
    (rig.folder / "leak").mkdir()
    (rig.folder / "leak" / "sitecustomize.py").write_text(LEAK)
    monkeypatch.setenv("PYTHONPATH", str(rig.folder / "leak"), prepend=os.pathsep)
    worker = serve(rig, model=save_language_model(rig.folder / "model", "llama", eos_token_id=[]))
    queue, request = rig.queue(), {"prompt": "The driver said", "max_tokens": 30}
    queue.submit(request | {"max_tokens": 1}).result(60)
    tasks = queue.submit_many([request] * 2, stream=True)
    streamed = ["".join(task.stream()) for task in tasks]
    assert streamed == [queue.submit(request).result(60)["text"]] * 2
    assert len(worker.events("instance_replaced")) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"max_batch_size": 1, "max_cache_tokens": 2 * CONTEXT},
        {"max_batch_size": 4, "max_cache_tokens": CONTEXT},
    ],
    ids=["slots", "blocks"],
)
def test_an_urgent_request_passes_endless_ones_which_then_go_on(rig, settings):
    model = save_language_model(
        rig.folder / "model", "llama", max_position_embeddings=CONTEXT, eos_token_id=[]
    )
    serve(rig, model=model, instances="cpu,cpu", **settings)
    until(lambda: len(rig.consumers()) == 2)
    queue, request = rig.queue(), {"prompt": STORY, "temperature": 1, "seed": 1}
    endless = request | {"max_tokens": CONTEXT}
    lows = [queue.submit(endless, priority="low", stream=True, instance=i) for i in rig.consumers()]
    streams = [low.stream() for low in lows]
    read = [next(stream) for stream in streams]
    highs = queue.submit_many([request | {"max_tokens": 300}] * 3, priority="high")
    [text] = {high.result(60)["text"] for high in highs}
    longer = queue.submit(request | {"max_tokens": 600}).result(60)["text"]
    for first, stream in zip(read, streams, strict=True):
        while len(first) < len(longer):
            first += next(stream)
        assert first[: len(longer) - 1] == longer[:-1]  # That may end within a character.
    assert longer.startswith(text[:-1])
    assert all(low.cancel() for low in lows)
    until(lambda: set(rig.consumers().values()) == {settings["max_batch_size"]})
    rig.assert_drained()


def test_tenants_pay_for_their_steps_also_when_cancelled_and_not_for_waiting(rig):
    model = save_language_model(
        rig.folder / "model", "llama", max_position_embeddings=CONTEXT, eos_token_id=[]
    )
    serve(rig, model=model, max_cache_tokens=CONTEXT, max_batch_size=2)
    queue, endless = rig.queue(), {"prompt": STORY, "max_tokens": CONTEXT, "temperature": 1}
    running = queue.submit(endless, tenant="runs", stream=True)
    chunks = running.stream()
    next(chunks)
    waiting = queue.submit(endless, tenant="waits")
    until(lambda: rig.consumers() == {"w0/0": 0})
    for _ in range(1000):
        next(chunks)
    assert waiting.cancel()
    until(lambda: rig.consumers() == {"w0/0": 1})
    assert running.cancel()
    until(lambda: rig.tenants()[b"runs"].device_share > 0.75, what="the charge of the steps")


def test_sequences_pay_for_their_steps_when_their_instance_dies(rig):
    model = save_language_model(
        rig.folder / "model", "llama", max_position_embeddings=CONTEXT, eos_token_id=[]
    )
    worker = serve(rig, model=model, max_cache_tokens=2 * CONTEXT)
    queue, endless = rig.queue(), {"prompt": STORY, "max_tokens": CONTEXT, "temperature": 1}
    early = queue.submit(endless, tenant="early", stream=True).stream()
    for _ in range(300):
        next(early)
    next(queue.submit(endless, tenant="late", stream=True).stream())
    worker.children()[0].kill()
    until(lambda: rig.tenants()[b"early"].device_share > 0.5, what="the charges")
    assert rig.tenants()[b"late"].device_share > 0
