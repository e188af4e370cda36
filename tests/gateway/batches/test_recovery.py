"""Batches whose callers give up, and whose gateways stall or are killed."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import openai
import pytest

from jitney.client.core.session import Session
from jitney.client.drivers import block
from jitney.client.jobs.control import Jobs
from jitney.client.jobs.upload import Upload
from support.waiting import until

from ..conftest import Gateway

COUNT, ENDPOINT = 20, "/v1/embeddings"
SHORT_LEASE = {"UPLOAD_PAUSE_S": 3.0}
IN_INPUTS, IN_RESULTS = "marked-input", "marked-id"


@pytest.fixture(scope="module")
def session(shared):
    (shared.folder / "own.py").write_text("def vectors(texts): return [[0.5]] * len(texts)")
    shared.worker("q=own:vectors")
    with closing(Session("q", shared.url)) as session:
        yield session


def connect(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0, timeout=60)


@pytest.fixture(scope="module")
def sound(session, start_gateway):
    with connect(start_gateway(limits=SHORT_LEASE)) as client:
        yield client


@pytest.fixture
def slow(shared, session, monkeypatch):
    """A gateway whose Redis holds back the replies that `hold` picks, until `release` is set."""
    proxy, is_held, release = shared.proxy(), threading.Event(), threading.Event()
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "60")
    gateway = Gateway(shared, SHORT_LEASE, redis_url=proxy.url)

    def hold(picks):
        def wait(request, reply):
            if picks(request, reply):
                is_held.set()
                release.wait(60)

        proxy.lose_reply_if = wait

    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(1))
        for step in (release.set, gateway.process.wait, gateway.process.kill):
            cleanup.callback(step)
        client = cleanup.enter_context(connect(gateway))
        yield SimpleNamespace(
            client=client,
            process=gateway.process,
            threads=threads,
            hold=hold,
            is_held=is_held,
            release=release,
        )
    assert "Traceback" not in gateway.output


def upload(client):
    request = {"method": "POST", "url": ENDPOINT, "body": {"model": "q", "input": IN_INPUTS}}
    lines = (json.dumps(request | {"custom_id": f"{IN_RESULTS}{n}"}) for n in range(COUNT))
    # The bad line ends a page of rows, which is then sent before the batch starts.
    return client.files.create(file="\n".join([*lines, "bad"]).encode(), purpose="batch")


def create(client, file):
    return client.batches.create(input_file_id=file.id, endpoint=ENDPOINT, completion_window="24h")


def poll(client, batch_id, while_it_is="in_progress"):
    return until(lambda: (one := client.batches.retrieve(batch_id)).status != while_it_is and one)


def job_id(batch_id):
    return batch_id.split("_")[1]


@pytest.fixture
def finished(shared, sound, slow):
    """The id of a batch whose requests have ended, and whose results `slow` cannot read yet."""
    shared.admin().pause(True)
    batch = create(sound, upload(sound))
    shared.admin().pause(False)
    shared.queue().job(job_id(batch.id)).wait(60)
    slow.hold(lambda _, reply: IN_RESULTS.encode() in reply)
    return batch.id


@pytest.fixture
def creating(sound, slow):
    """A `create` that is held up in `slow` while it sends its rows, and its batch's id."""
    file = upload(sound)
    slow.hold(lambda request, _: IN_INPUTS.encode() in request and b"EVALSHA" in request)
    call = slow.threads.submit(create, slow.client, file)
    assert slow.is_held.wait(60)
    (batch,) = sound.batches.list(limit=1).data
    assert batch.status == "validating"
    return call, batch.id


def test_a_poll_does_not_wait_for_the_results_to_be_counted(slow, finished):
    batch = slow.client.batches.retrieve(finished)
    assert (batch.status, batch.output_file_id, batch.completed_at) == ("in_progress", None, None)


def test_a_list_does_not_wait_for_the_results_to_be_counted(slow, finished):
    assert slow.client.batches.list(limit=1).data[0].status == "in_progress"


def test_the_count_goes_on_with_no_caller(session, slow, finished):
    jobs = Jobs(session)
    uncounted = block(jobs.info(job_id(finished))).metadata
    slow.client.batches.retrieve(finished)
    slow.release.set()
    until(lambda: block(jobs.info(job_id(finished))).metadata != uncounted)
    assert slow.client.batches.retrieve(finished).request_counts.completed == COUNT


def test_a_gateway_that_is_killed_while_it_counts_holds_up_no_other(sound, slow, finished):
    slow.client.batches.retrieve(finished)
    assert slow.is_held.wait(60)
    slow.process.kill()
    batch = poll(sound, finished)
    assert len(sound.files.content(batch.output_file_id).text.splitlines()) == COUNT


def test_a_late_count_does_not_bring_back_a_deleted_file(sound, slow, finished):
    slow.client.batches.retrieve(finished)
    assert slow.is_held.wait(60)
    file_id = poll(sound, finished).output_file_id
    sound.files.delete(file_id)
    slow.is_held.clear()
    slow.hold(lambda request, _: b"input_tokens" in request)  # This stores its summary.
    slow.release.set()
    assert slow.is_held.wait(60)
    with pytest.raises(openai.NotFoundError):
        sound.files.retrieve(file_id)


def test_a_batch_whose_gateway_is_killed_during_create_fails(sound, slow, creating):
    slow.process.kill()
    batch = poll(sound, creating[1], "validating")
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    assert batch.failed_at
    assert "create it again" in batch.errors.data[0].message


def test_a_create_that_outlasts_its_lease_renews_it(sound, slow, creating):
    call, batch_id = creating
    lapses_at = time.monotonic() + SHORT_LEASE["UPLOAD_PAUSE_S"]
    until(lambda: time.monotonic() > lapses_at)
    assert sound.batches.retrieve(batch_id).status == "validating"
    slow.release.set()
    assert poll(sound, call.result().id).status == "completed"


def test_a_gateway_that_wakes_after_its_batch_has_failed_asks_for_a_retry(sound, slow, creating):
    call, batch_id = creating
    slow.process.send_signal(signal.SIGSTOP)
    assert poll(sound, batch_id, "validating").status == "failed"
    slow.release.set()
    slow.process.send_signal(signal.SIGCONT)
    with pytest.raises(openai.InternalServerError, match="the gateway stalled"):
        call.result()


def test_a_batch_that_version_0_2_left_validating_fails(session, sound):
    notes = (
        b'{"type":"openai_batch","endpoint":"/v1/embeddings","input_file_id":"f",'
        b'"metadata":null,"total":0,"refused":0,"summary":null}'
    )
    cut_off = Upload(session, {}, notes)
    block(cut_off.send())
    assert poll(sound, f"batch_{cut_off.id}_{b'q'.hex()}", "validating").status == "failed"
