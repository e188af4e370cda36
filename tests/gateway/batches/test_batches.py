"""OpenAI's Files and Batch API, with the stock client."""

import json
import socket
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import openai
import pytest
from openai.types import Batch, Completion, CreateEmbeddingResponse, FileObject
from openai.types.chat import ChatCompletion

from jitney.client.core.session import Session
from jitney.client.drivers import block
from jitney.client.jobs.upload import Upload
from support.layout import keys_of_files_and_jobs, keys_of_single_jobs, uploaded_bytes
from support.openai_server import REFUSAL, OpenAIServer
from support.servers import free_port
from support.waiting import until

CHAT, EMBEDDINGS, COMPLETIONS = "/v1/chat/completions", "/v1/embeddings", "/v1/completions"
HANDLERS = """
from support.handlers import obey

def vectors(texts):
    return [[len(obey(text)), 0.5] for text in texts]

def talk(requests):
    texts = [request.get("prompt") or request["messages"][-1]["content"] for request in requests]
    return [{"text": obey(text), "finish_reason": "stop"} for text in texts]
"""
CONFIG = """
[queues."a/vectors"]
handler = "batched:vectors"
max_batch_size = 256

[queues.talk]
handler = "batched:talk"
max_batch_size = 1
max_job_bytes = 200000
max_tenant_job_bytes = 300000

[queues.far]
handler = "proxy"
model = "theirs"
options = {{ url = "{url}" }}
"""
TENANTS = ("acme", "globex", "small", "lister", "frugal")
KEYS = {"api_key": "operator", "tenant_keys": ",".join(f"{name}={name}" for name in TENANTS)}


@pytest.fixture(scope="module")
def gateway(shared, start_gateway):
    with closing(OpenAIServer(shared, "requests")) as server:
        server.start()
        (shared.folder / "batched.py").write_text(HANDLERS)
        (shared.folder / "jitney.toml").write_text(CONFIG.format(url=server.url))
        shared.worker("a/vectors", "talk", "far")
        yield start_gateway(max_body_bytes=100_000, **KEYS)


@pytest.fixture(scope="module")
def limited(gateway, start_gateway):
    limits = {"MAX_FILE_BYTES": 600_000, "UPLOAD_PAUSE_S": 1.0}
    return start_gateway(limits=limits, max_tenant_file_bytes=1_000_000, job_ttl_s=500, **KEYS)


@pytest.fixture
def connect(gateway):
    with ExitStack() as clients:

        def connect(key, to=gateway):
            client = openai.OpenAI(base_url=f"{to.url}/v1", api_key=key, max_retries=0)
            return clients.enter_context(client)

        yield connect


@pytest.fixture
def stock(connect):
    return connect("acme")


def request(custom_id, url, model, **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": model, **body}}
    return json.dumps(line)


def chat(custom_id, text, model="talk", **body):
    return request(custom_id, CHAT, model, messages=[{"role": "user", "content": text}], **body)


def upload(client, lines, **options):
    content = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    return client.files.create(file=("in.jsonl", content), purpose="batch", **options)


def create(client, lines, endpoint=CHAT, **options):
    file = upload(client, lines)
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


def ended(client, batch):
    until(lambda: client.batches.retrieve(batch.id).status != "in_progress")
    return Batch.model_validate_json(client.batches.with_raw_response.retrieve(batch.id).content)


def read(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()]


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def test_a_file_over_max_body_bytes_is_stored_read_back_and_deleted(shared, stock):
    content = bytes(range(256)) * 4000 + b"\r\n--"
    made = stock.files.with_raw_response.create(file=("résumé 1.jsonl", content), purpose="batch")
    file = FileObject.model_validate_json(made.content)
    assert (file.filename, file.bytes) == ("résumé 1.jsonl", len(content))
    assert file.expires_at - file.created_at == 7 * 24 * 3600
    assert stock.files.retrieve(file.id) == stock.files.wait_for_processing(file.id) == made.parse()
    assert stock.files.content(file.id).content == content
    assert stock.files.delete(file.id).deleted
    for call in (stock.files.retrieve, stock.files.content, stock.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)
    assert not shared.redis.keys(f"*{file.id}*")


def test_each_bad_line_goes_to_the_error_file_alone(stock):
    lines = [
        chat("typo", "x", model="tlak"),
        chat("first", "é", max_tokens=5),
        "",
        "{oops",
        "[]",
        chat("first", "again"),
        chat("other", "x", model="a/vectors"),
        request("url", EMBEDDINGS, "talk", input="x"),
        chat("warm", "x", temperature=9),
        chat("streams", "x", stream=True),
        chat("raises", "raise"),
        chat("half", "\ud800"),
        chat("long", "x" * 100_000),
        chat(7, "x"),
        chat("last", "x" * 70_000),
    ]
    content = "\r\n".join(lines).encode("utf-8-sig") + b"\n\xff\n"
    batch = ended(stock, create(stock, content, metadata={"for": "night"}))
    assert (batch.status, batch.model, batch.metadata) == ("completed", "talk", {"for": "night"})
    assert counts(batch) == (15, 2, 13)

    outputs = read(stock, batch.output_file_id)
    answers = [ChatCompletion.model_validate(one["response"]["body"]) for one in outputs]
    assert [one["custom_id"] for one in outputs] == ["first", "last"]
    assert [answer.choices[0].message.content for answer in answers] == ["É", "X" * 70_000]
    assert read(stock, batch.output_file_id) == outputs
    size = len(stock.files.content(batch.output_file_id).content)
    assert stock.files.retrieve(batch.output_file_id).bytes == size

    errors = read(stock, batch.error_file_id)
    assert [(e["custom_id"], e["response"]["status_code"], e["error"]["code"]) for e in errors] == [
        ("typo", 400, "mismatched_model"),
        (None, 400, "invalid_json"),
        (None, 400, "invalid_request"),
        ("first", 400, "duplicate_custom_id"),
        ("other", 400, "mismatched_model"),
        ("url", 400, "mismatched_url"),
        ("warm", 400, "invalid_request"),
        ("streams", 400, "unsupported_parameter"),
        ("raises", 502, "handler_error"),
        ("half", 400, "invalid_task"),
        (None, 413, "body_too_large"),
        (None, 400, "invalid_request"),
        (None, 400, "invalid_json"),
    ]
    fault = errors[6]["response"]["body"]["error"]
    assert (fault["param"], fault["message"][:20]) == ("temperature", "line 9: temperature:")


def test_a_request_of_several_texts_gets_the_answer_of_its_own_route(stock):
    bodies = [{"input": ["a", "bb", "ccc"]}, {"input": "dddd", "encoding_format": "base64"}]
    lines = [request(str(at), EMBEDDINGS, "a/vectors", **one) for at, one in enumerate(bodies)]
    lines.insert(1, request("mixed", EMBEDDINGS, "a/vectors", input=["a", "raise"]))
    batch = ended(stock, create(stock, "\n".join(lines).encode("utf-16"), EMBEDDINGS))
    assert counts(batch) == (3, 2, 1)
    direct = [
        stock.post("/embeddings", body={"model": "a/vectors"} | b, cast_to=object) for b in bodies
    ]
    assert [one["response"]["body"] for one in read(stock, batch.output_file_id)] == direct
    assert len(CreateEmbeddingResponse.model_validate(direct[0]).data) == 3

    lines = [request("two", COMPLETIONS, "talk", prompt=["a", "b"])]
    batch = ended(stock, create(stock, lines, COMPLETIONS))
    (output,) = read(stock, batch.output_file_id)
    choices = Completion.model_validate(output["response"]["body"]).choices
    assert ([choice.text for choice in choices], batch.error_file_id) == (["A", "B"], None)


def test_a_proxys_queue_gets_bodies_whole_and_its_answers_and_refusals_are_kept(shared, stock):
    prompts = {"a": "fine", "b": "status 422", "c": "fine"}
    lines = [request(name, COMPLETIONS, "far", prompt=one, n=3) for name, one in prompts.items()]
    batch = ended(stock, create(stock, lines, COMPLETIONS))
    assert [one["body"]["n"] for one in shared.journal("requests")] == [3] * 3
    direct = stock.post("/completions", body=json.loads(lines[0])["body"], cast_to=object)
    assert [one["response"]["body"] for one in read(stock, batch.output_file_id)] == [direct] * 2
    (refused,) = (one["response"] for one in read(stock, batch.error_file_id))
    assert (refused["status_code"], refused["body"]) == (422, json.loads(REFUSAL))
    usage = batch.usage
    assert (usage.input_tokens, usage.total_tokens) == (6, 10)
    assert usage.input_tokens_details.cached_tokens == 2


def test_a_batch_goes_on_with_no_gateway_and_no_input_file(shared, connect, start_gateway):
    first = start_gateway(**KEYS)
    client = connect("acme", first)
    batch = create(
        client, [chat("0", "gate:alone"), *(chat(str(n), f"t{n}") for n in range(1, 40))]
    )
    assert (batch.status, counts(batch), batch.output_file_id) == ("in_progress", (40, 0, 0), None)
    client.files.delete(batch.input_file_id)
    first.close()
    shared.open("alone")
    assert shared.queue("talk").job(batch.id.split("_")[1]).wait(60)["ok"] == 40

    other = connect("acme")
    outputs = read(other, ended(other, batch).output_file_id)
    texts = [one["response"]["body"]["choices"][0]["message"]["content"] for one in outputs]
    assert texts == ["GATE:ALONE", *(f"T{n}" for n in range(1, 40))]


def test_a_batch_is_not_retried_as_a_job_since_its_files_are_final(shared, stock):
    batch = ended(stock, create(stock, [chat("a", "raise")]))
    job = json.loads(shared.cli("job", "list", "talk").stdout.splitlines()[-1])
    assert "is a batch" in shared.cli("job", "retry", "talk", job["id"]).stderr
    assert stock.batches.retrieve(batch.id) == batch


def test_a_cancelled_batch_keeps_what_is_done(shared, stock):
    batch = create(stock, [chat("done", "a"), "bad", chat("held", "gate:c"), chat("later", "b")])
    until(lambda: counts(stock.batches.retrieve(batch.id)) == (4, 1, 1))
    cancelled = stock.batches.cancel(batch.id)
    shared.open("c")
    assert (cancelled.status, counts(cancelled)) == ("cancelled", (4, 1, 3))
    assert stock.batches.cancel(batch.id) == cancelled
    assert [one["custom_id"] for one in read(stock, cancelled.output_file_id)] == ["done"]
    unrun = read(stock, cancelled.error_file_id)[1:]
    assert [(one["custom_id"], one["response"], one["error"]["code"]) for one in unrun] == [
        ("held", None, "batch_cancelled"),
        ("later", None, "batch_cancelled"),
    ]
    with pytest.raises(openai.ConflictError, match="has completed"):
        stock.batches.cancel(ended(stock, create(stock, [chat("a", "a")])).id)


def test_any_reader_of_lines_gets_whole_records(stock):
    text = "A\u2028B\u2029C\x85D"
    batch = ended(stock, create(stock, [chat(text, text), chat(f"bad {text}", "raise")]))
    (output,), (error,) = (
        map(json.loads, stock.files.content(file_id).iter_lines())
        for file_id in (batch.output_file_id, batch.error_file_id)
    )
    assert output["response"]["body"]["choices"][0]["message"]["content"] == text
    assert (output["custom_id"], error["custom_id"]) == (text, f"bad {text}")


def test_a_batch_expires_at_the_end_of_its_window_and_keeps_what_is_done(shared, stock):
    file = upload(stock, [chat("done", "a"), chat("held", "gate:window")])
    made = stock.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="5s")
    job = shared.queue("talk").job(made.id.split("_")[1])
    until(lambda: job.status()["ok"])
    batch = ended(stock, made)
    shared.open("window")
    assert (batch.status, batch.completion_window, counts(batch)) == ("expired", "5s", (2, 1, 1))
    assert batch.created_at + 5 == batch.expires_at <= batch.expired_at
    assert [one["error"]["code"] for one in read(stock, batch.error_file_id)] == ["batch_expired"]


def test_a_batch_of_version_0_2_has_no_end_to_its_window(shared, stock):
    notes = (
        b'{"type":"openai_batch","endpoint":"/v1/completions","input_file_id":"f","metadata":null}'
    )
    with closing(Session("talk", shared.url)) as session:
        job = block(Upload(session, {"tenant": "acme"}, notes).finish())
    batch = stock.batches.retrieve(f"batch_{job}_{b'talk'.hex()}")
    assert (batch.completion_window, batch.expires_at) == ("24h", None)


def test_a_window_that_is_no_length_of_time_is_refused(stock):
    file = upload(stock, [chat("a", "a")])
    with pytest.raises(openai.BadRequestError, match="completion_window"):
        stock.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="soon")


def test_a_file_is_not_kept_for_less_than_was_asked(stock):
    week = {"anchor": "created_at", "seconds": 7 * 24 * 3600}
    longer = week | {"seconds": week["seconds"] + 1}
    assert upload(stock, b"x", expires_after=week).id
    with pytest.raises(openai.BadRequestError, match=r"expires_after .* job_ttl_s is 604800"):
        upload(stock, b"x", expires_after=longer)


def test_a_batchs_results_are_not_kept_for_less_than_was_asked(stock):
    week = {"anchor": "created_at", "seconds": 7 * 24 * 3600}
    longer = week | {"seconds": week["seconds"] + 1}
    made = ended(stock, create(stock, [chat("a", "a")], output_expires_after=week))
    with pytest.raises(openai.BadRequestError, match=r"output_expires_after .* is 604800"):
        create(stock, [chat("a", "a")], output_expires_after=longer)
    assert stock.batches.list(limit=1).data[0].id == made.id


def test_a_parameter_beside_the_body_of_a_line_is_refused(stock):
    lines = [json.loads(chat(name, "a")) | {name: 1} for name in ("max_tokens", "my_note")]
    batch = ended(stock, create(stock, map(json.dumps, lines)))
    (error,) = read(stock, batch.error_file_id)
    assert error["error"]["message"].startswith("line 1: max_tokens: put it in the line's body")
    assert [one["custom_id"] for one in read(stock, batch.output_file_id)] == ["my_note"]


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("n" * 513, {}, "filename is over 512"),
        ("a", {"expires_after[seconds]": ["1", "1"]}, "expires_after[seconds] twice"),
    ],
)
def test_a_form_that_would_be_changed_is_refused(gateway, name, fields, cause):
    data = {"purpose": "batch", "expires_after[anchor]": "created_at"} | fields
    answer = gateway.client("acme").post("/v1/files", data=data, files={"file": (name, b"x")})
    assert (answer.status_code, cause in answer.text) == (400, True)


def test_a_tenant_sees_only_its_own_files_and_batches(shared, connect, stock):
    batch = ended(stock, create(stock, [chat("a", "secret")]))
    plain = shared.queue("talk").submit_job([{"prompt": "x"}], tenant="globex")
    stranger, operator = connect("globex"), connect("operator")
    assert [*stranger.files.list(), *stranger.batches.list()] == []
    files = batch.input_file_id, batch.output_file_id
    calls = [(call, batch.id) for call in (stranger.batches.retrieve, stranger.batches.cancel)]
    calls.append((stranger.batches.retrieve, f"batch_{plain.id}_{b'talk'.hex()}"))
    for call in (stranger.files.retrieve, stranger.files.content, stranger.files.delete):
        calls += [(call, file_id) for file_id in files]
    for call, name in calls:
        with pytest.raises(openai.NotFoundError):
            call(name)
    with pytest.raises(openai.NotFoundError):
        stranger.batches.create(input_file_id=files[0], endpoint=CHAT, completion_window="24h")
    assert batch.id in [one.id for one in operator.batches.list()]
    assert {*files} <= {one.id for one in operator.files.list()}


def test_lists_come_in_pages_over_all_queues_and_survive_deletions(connect):
    client = connect("lister")
    lines = [
        ([chat("a", "a")], CHAT),
        ([request("a", EMBEDDINGS, "a/vectors", input="a")], EMBEDDINGS),
    ]
    batches = [ended(client, create(client, *one)) for one in lines * 2]
    assert [one.id for one in client.batches.list(limit=3)] == [one.id for one in batches[::-1]]
    files = [name for one in batches for name in (one.input_file_id, one.output_file_id)]
    assert [one.id for one in client.files.list(limit=3, order="asc")] == files
    assert [one.id for one in client.files.list(purpose="batch_output")] == files[::-2]
    assert [client.files.delete(one.id).id for one in client.files.list(limit=2)] == files[::-1]
    assert client.batches.retrieve(batches[0].id).to_dict() == batches[0].to_dict()


def test_a_tenants_batches_have_a_cap_and_deleting_their_files_makes_room(connect):
    client, lines = connect("frugal"), [chat(str(at), "x" * 55_000) for at in range(2)]
    batches = [ended(client, create(client, lines)) for _ in range(2)]
    with pytest.raises(openai.BadRequestError, match="max_tenant_job_bytes"):
        create(client, lines)
    assert len(client.batches.list().data) == 2
    for batch in batches:
        client.files.delete(batch.output_file_id)
    assert ended(client, create(client, lines)).status == "completed"


def test_a_batch_whose_outputs_outgrow_max_job_bytes_fails_and_keeps_what_is_done(connect):
    client = connect("operator")
    batch = ended(client, create(client, [chat(str(at), "huge:90000") for at in range(4)]))
    assert (batch.status, counts(batch)) == ("failed", (4, 2, 2))
    assert "max_job_bytes" in batch.errors.data[0].message
    assert len(read(client, batch.output_file_id)) == 2


def test_50000_requests_run_and_one_more_is_refused(shared, stock):
    lines = [
        request(str(at), EMBEDDINGS, "a/vectors", input="x" * (at % 7 + 1)) for at in range(50_001)
    ]
    before = keys_of_single_jobs(shared.redis)
    with pytest.raises(openai.BadRequestError, match="at line 50001, the file has over 50000"):
        create(stock, lines, EMBEDDINGS)
    assert keys_of_single_jobs(shared.redis) <= before
    batch = ended(stock, create(stock, lines[:-1], EMBEDDINGS))
    outputs = read(stock, batch.output_file_id)
    got = [(one["custom_id"], one["response"]["body"]["data"][0]["embedding"]) for one in outputs]
    assert got == [(str(at), [at % 7 + 1, 0.5]) for at in range(50_000)]


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"id,text\n1,a\n", 400, "line 1: it is not JSON"),
        (f"[{chat('a', 'a')}]".encode(), 400, "put one request on each line"),
        (b" \n", 400, "it is blank"),
        (b"\n" * 500_001, 400, "over 500000 lines"),
        (chat("a", "a", model="nowhere").encode(), 404, "no worker has served a queue named"),
    ],
    ids=["a table", "an array", "blank", "endless", "no model"],
)
def test_a_file_with_no_usable_request_makes_no_batch(stock, content, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refused:
        create(stock, content)
    assert refused.value.status_code == status


def test_uploads_that_are_too_large_refused_or_cut_off_leave_nothing(shared, connect, limited):
    client = connect("small", limited)

    def stored():
        return uploaded_bytes(shared.redis, "small")

    for size in (600_001, 5_000_000):
        with pytest.raises(openai.APIStatusError, match="over the limit of 600000 bytes"):
            upload(client, bytes(size))
    with pytest.raises(openai.BadRequestError, match="purpose: Input should be 'batch'"):
        client.files.create(file=bytes(500_000), purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="missing or empty"):
        upload(client, b"")
    head = (
        b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer small\r\n"
        b"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 500000\r\n\r\n"
        b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    )
    for leaves in (True, False):
        with socket.create_connection(("127.0.0.1", urlsplit(limited.url).port)) as connection:
            connection.sendall(head + bytes(400_000))
            until(stored)
            assert leaves or connection.recv(99).startswith(b"HTTP/1.1 408")
        until(lambda: not stored())

    whole = upload(client, bytes(600_000))
    assert whole.expires_at - whole.created_at == 500
    with pytest.raises(openai.BadRequestError, match="max_tenant_file_bytes, 1000000"):
        upload(client, bytes(600_000))
    assert [one.id for one in client.files.list()] == [whole.id]
    client.files.delete(whole.id)
    assert not stored()


def test_on_a_cluster_files_and_batches_expire_and_leave_no_key(rig, connect, start_gateway):
    rig.main = rig.server("cluster-enabled yes", f"cluster-port {free_port()}")
    rig.redis.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
    rig.url = rig.url.replace("redis:", "redis+cluster:")
    rig.worker()
    own = start_gateway(rig)
    client, soon = connect("unused", own), {"anchor": "created_at", "seconds": 1}
    file = upload(client, [chat("a", "a", model="q")])
    client.batches.create(
        input_file_id=file.id, endpoint=CHAT, completion_window="24h", output_expires_after=soon
    )
    upload(client, b"x", expires_after=soon)
    client.files.delete(file.id)
    own.close()
    until(lambda: not keys_of_files_and_jobs(rig.redis))
