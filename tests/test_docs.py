"""The docs' examples that need no real model. Here stand-ins serve the models.

gateway/test_real_models.py follows the pages on models, and test_packaging.py the README and the
tutorial.
"""

import json
import os
import queue
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import Request

import fsspec
import pandas
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jitney.config import load_worker
from support.collector import own_collector
from support.manual import follow
from support.rig import ROOT, TESTS, Rig
from support.scraping import HTTP, get
from support.servers import free_port
from support.waiting import until

collector = own_collector

STAND_INS = """
def vectors(texts):
    return [[len(text), 0.5] for text in texts]

classify = vectors

class Named:
    def __init__(self, model="first"):
        self.model = model

    def __call__(self, texts):
        return [self.model] * len(texts)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One worker for the pages that start none. Each of its queues puts text in capitals."""
    scripted = [f"{one}=support.handlers:Scripted" for one in ("embed", "transcribe", "summarise")]
    with closing(Rig(tmp_path_factory.mktemp("shared"))) as rig:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.upper().startswith("JITNEY_")]:
                patch.delenv(name)
            rig.worker(*scripted, "generate=support.handlers:spell", max_attempts=1)
        yield rig


@pytest.fixture
def stand_ins():
    Path("handlers.py").write_text(STAND_INS)


@pytest.fixture
def receiver():
    """An HTTP server that keeps each POST in `posts`, and gives `answer`, or else the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.put((dict(self.headers), body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.answer or body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.answer = queue.SimpleQueue(), None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_a_reader_refuses_other_addresses_and_notices_what_is_left(shared):
    with (
        pytest.raises(AssertionError, match=r"run these examples of jobs\.md"),
        follow("jobs.md", shared) as page,
        pytest.raises(AssertionError, match=r"swap example\.com"),
    ):
        page.text("HOOK_SECRET=")


def test_handlers_and_testing(rig, receiver):
    Image.new("RGB", (8, 8), "white").save("cat.jpg")
    Image.new("RGB", (8, 8), "black").save("dog.jpg")
    with follow("handlers.md", rig, {"http://127.0.0.1:9000": receiver.url}) as page:
        handlers = "def shout", "class Greet", "class Images", "class Fetch", "def spell"
        page.save("handlers.py", *handlers)
        assert page.sh("handlers:shout") == ['"HELLO"\n']
        assert rig.queue("shout").submit("hello").result(60) == "HELLO"
        page.sh("handlers:Greet")
        assert rig.queue("greet").submit("Ada").result(60) == "Hi from cpu, Ada"
        page.sh("handlers:Images")
        assert rig.queue("images").submit(Path("cat.jpg").read_bytes()).result(60) == "day"
        page.sh("handlers:Fetch")
        assert rig.queue("fetch").submit("echo").result(60) == "echo"
        rig.worker("spell=handlers:spell")
        task = rig.queue("spell").submit("two words", stream=True)
        assert (list(task.stream()), task.result(60)) == (["two", "words"], "two words")

    with follow("testing.md", rig) as page:
        assert page.sh("jitney try") == ['"day"\n"night"\n']
        page.python("def test_shout", then="test_shout(); test_through_a_queue()")


def test_client(shared):
    shared.worker("photos=support.handlers:echo")
    with follow("client.md", shared, {"timeout=5": "timeout=60"}) as page:
        printed = page.python(
            *('Queue("embed")', "estimate()", "submit_many", "stream()", "class Label"),
            given="texts, image = ['a', 'b'], {'name': 'cat', 'score': 1}",
            then="print('', vector, [task.result(60) for task in tasks], label)",
        )
        assert printed == "WHY? HELLO ['A', 'B'] name='cat' score=1.0\n"


def test_wire_protocol(shared):
    with follow("wire-protocol.md", shared) as page:
        printed = page.run(f"redis-cli -p {shared.main.port}", stdin=page.text("XADD"))
        assert "\nid\ndoc-1\n" in printed
        assert '\noutput\n"HELLO"\n' in printed


def test_jobs(shared, receiver):
    Path("reviews.csv").write_text("id,review\n1,quick\n2,late\n")
    with follow("jobs.md", shared, {"https://example.com": receiver.url, "100_000": "100"}) as page:
        page.sh("job=$(")
        table = pq.read_table("vectors.parquet").flatten().to_pydict()
        assert (table["keep.id"], table["output"]) == (["1", "2"], ["QUICK", "LATE"])

        printed = page.python(
            *("submit_job", "then="),
            given="audio = 'words'",
            then="print(vector, task.details['queue'])",
        )
        assert "'total': 100," in printed
        assert printed.endswith("WORDS embed\n")

        *_, job = page.sh("HOOK_SECRET=")
        headers, body = receiver.posts.get(timeout=60)
        given = f"secret, body, headers = {(page.environment['HOOK_SECRET'], body, headers)}"
        page.python("verify(", given=given, then="assert notice['state'] == 'done'")
        assert json.loads(body)["id"] == job.strip()
        assert json.loads(body).keys() >= json.loads(page.text('"eta_s"')).keys()

        ok, failed = page.text('"doc-1"').replace(", ...", "").splitlines()
        for shown, text, options in (ok, "hi", {"tenant": "acme"}), (failed, "raise", {}):
            shared.queue("embed").submit(text, notify="hooks", **options)
            assert json.loads(receiver.posts.get(timeout=60)[1]).keys() == json.loads(shown).keys()


def test_inputs(shared):
    for folder in ("logs", "bucket/reviews", "documents"):
        Path(folder).mkdir(parents=True)
    frame = pandas.DataFrame({"review": ["quick"]})
    frame.to_excel("reviews.xlsx", sheet_name="May")
    frame.to_parquet("bucket/reviews/part-0.parquet")
    with fsspec.open("logs/a.jsonl.zst", "wt", compression="infer") as file:
        file.write('{"id": 7, "message": {"text": "late"}}')
    Path("documents/a.md").write_text("notes")
    Path("documents/b.png").write_text("left out")
    # cli/test_datasets.py runs such a command on a real S3 server.
    with follow("inputs.md", shared, {"s3://my-bucket": "bucket"}) as page:
        sheet, logs, _, job = page.sh("--sheet")
    assert json.loads(sheet) == {"line": 2, "output": "QUICK"}
    assert json.loads(logs) == {"line": 1, "keep": {"id": 7}, "output": "LATE"}
    assert pq.read_table("bucket/vectors.parquet")["output"].to_pylist() == ["QUICK"]
    assert list(shared.queue("embed").job(job.strip()).results()) == ["NOTES"]


def test_operations_and_monitoring(shared):
    embed = shared.queue("embed")
    flood = embed.submit_many(["spam"] * 6, tenant="acme", delay=3600)
    with follow("operations.md", shared, {"embed ID": f"embed {flood[0].id}"}) as page:
        status, listed, _, purged, _ = page.sh("queue purge")
        assert "6 acme" in status
        assert [json.loads(line)["tenant"] for line in listed.splitlines()] == ["acme"] * 5
        assert purged.startswith("Cancelled 6 tasks")
        assert json.loads(page.sh("task show")[0])["status"] == "cancelled"
    assert embed.submit("resumed").result(60) == "RESUMED"

    with follow("monitoring.md", shared) as page:
        shown = page.text("$ jitney status").removeprefix("$ jitney status embed\n")
        assert shown.split()[:8] == status.split()[:8]
        labels = re.compile(r"^  (\w+)  ", re.MULTILINE)
        # Other pages' examples may have left failures in this queue.
        assert labels.findall(shown) == [one for one in labels.findall(status) if one != "failures"]


def test_reliability(shared):
    with follow("reliability.md", shared) as page:
        server = shared.server(page.text("appendonly"))
        assert server.redis.config_get("appendfsync") == {"appendfsync": "everysec"}


def test_failures(rig):
    def shape(summary):
        return sorted(re.sub(r"example \S+|[\d:-]{8,10}| +$", "", summary, flags=re.M).split("\n"))

    handler = rig.folder / "prices.py"
    code = "def read(orders):\n    return [float(one['amount']%s) for one in orders]\n"
    handler.write_text(code % "")
    rig.worker("prices=prices:read")
    prices = rig.queue("prices")
    prices.submit_many([{"amount": f"{n},50"} for n in range(40)], tenant="acme", reply_to="shop")
    prices.submit_many([{"amount": "1.50"}, {}], tenant="globex")
    until(lambda: rig.figures("prices").dead == 41)
    with follow("failures.md", rig) as page:
        (summary,) = page.sh("dead summary")
        shown = page.text("count  tenant").replace("'39,50'", re.search(r"'\d+,50'", summary)[0])
        assert shape(summary.strip()) == shape(shown.strip())
        handler.write_text(code % ".replace(',', '.')")
        page.sh("jitney reload")
    results = rig.results(80, "shop", "prices")
    assert {one["retry_of"] for one in results[40:] if one["status"] == "ok"} == {
        one["id"] for one in results[:40]
    }
    assert [letter.tenant for letter in rig.admin("prices").dead_letters()] == ["globex"]


def test_settings(rig):
    rig.redis.config_set("requirepass", "PASSWORD")
    with follow("settings.md", rig) as page:
        page.save("jitney.toml", "[queues.embed]")
        queues = load_worker([], {}).queues
        assert (queues["embed"].max_batch_size, queues["reviews"].options) == (64, {"top_k": 3})
        assert [one.batch_wait_timeout_ms for one in queues.values()] == [5, 5]

        # Without the secret file, the command would take jitney.toml's URL, which has no password.
        del page.environment["JITNEY_REDIS_URL"]
        page.sh("mkdir secrets")


def test_cache(rig):
    with follow("cache.md", rig) as page:
        page.save("shout.py", "def shout")
        page.sh("jitney worker")
        assert page.python("submit_many") == "['YES', 'NO', 'YES']\n2 runs\n"


def test_scheduling(shared):
    with follow("scheduling.md", shared) as page:
        page.save("jitney.toml", "device_resources", "rate_limit", "acme", "latency_target_ms")
    config = load_worker([], {})
    assert config.settings.device_resources == {"memory_gb": 16}
    assert config.queues["images"].resources == {"memory_gb": 12}
    assert config.queues["embed"].tenant_rate_limits == {"trial": 5, "*": 100}
    assert config.queues["search"].tenant_weights == {"acme": 3}
    assert config.queues["rank"].latency_target_ms == 150


def test_models(rig, stand_ins):
    rig.worker("search=handlers:Named", "reviews=handlers:Named")
    with follow("models.md", rig) as page:
        page.sh("jitney reload")
        assert rig.queue("search").submit("").result(60) == "intfloat/e5-base-v2"
        task = rig.queue("reviews").submit("")
        assert (task.result(60), task.details["model_version"]) == ("/models/june", "june")

        page.save("jitney.toml", "max_loaded")
        config = load_worker([], {})
        assert (len(config.queues), config.settings.max_loaded) == (5, 2)


def test_celery(rig, stand_ins):
    Path("shop").mkdir()
    Path("shop/tasks.py").write_text("from celery import Celery\napp = Celery()")
    port = free_port()
    swaps = {
        "worker embed": "worker embed=handlers:Named",
        " flower ": f" flower --port={port} ",
        "pip install": "python -m pip install --dry-run --no-index --no-build-isolation",
        '".[': f'"{ROOT}[',
    }
    with follow("celery.md", rig, swaps) as page:
        assert "satisfied: celery" in page.sh("worker embed")[0]
        page.sh("--celery-app")
        printed = page.python(
            "send_task", then="print(vector, app.send_task('x', ['hi'], queue='classify').get())"
        )
        assert printed == "sentence-transformers/all-MiniLM-L6-v2 [2, 0.5]\n"
        assert "satisfied: flower" in page.sh(" flower ")[0]
        assert until(lambda: get(port, "/")[0]) == 401


def test_proxy(rig, receiver):
    choice = {"text": ", a bus", "message": {"content": "Paris"}, "finish_reason": "stop"}
    receiver.answer = json.dumps({"choices": [choice]}).encode()
    tiny = f"python -P {TESTS}/support/tiny_server.py {{port}}"
    swaps = {"http://127.0.0.1:8080": receiver.url, "llama-server": tiny}
    with follow("proxy.md", rig, swaps) as page:
        [output] = page.sh("chat=proxy")
        assert json.loads(output)["text"] == ", a bus"
        assert page.python("chat.completions") == "Paris\n"
        page.save("jitney.toml", "max_loaded")
        [output] = page.sh("worker small large")
        assert "large.gguf" in json.loads(output)["text"]
    bodies = [json.loads(receiver.posts.get_nowait()[1]) for _ in range(2)]
    assert [body["model"] for body in bodies] == ["my-model"] * 2


def test_tracing(rig, stand_ins, collector):
    swaps = {
        "http://127.0.0.1:4318": collector.url,
        "worker embed": "worker embed=handlers:vectors",
    }
    with follow("tracing.md", rig, swaps) as page:
        del page.environment["OTEL_EXPORTER_OTLP_ENDPOINT"]
        page.sh("export OTEL")
        assert all("tracing_on" in log.read_text() for log in page.logs)
        until(lambda: rig.consumers("embed"))
        request = Request(
            f"http://127.0.0.1:{page.gateway_port}/v1/embeddings",
            json.dumps({"model": "embed", "input": "hi"}).encode(),
            {"Content-Type": "application/json"},
        )
        HTTP.open(request, timeout=60).close()
        root, task, *parts = re.findall(r"^\W*(\w+ \S+)", page.text("└─"), re.MULTILINE)
        span = collector.child(collector.named(root)[0], task)
        assert [collector.child(span, name).name for name in parts] == parts
