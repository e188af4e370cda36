"""With default settings, a job loses no row to a fault of the whole server behind its queue.

The faults take up to a minute and little else, so they all run at once, each on its own queue.
"""

import json
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from support.openai_server import OpenAIServer
from support.rig import Rig
from support.waiting import until

ROWS = [f"row {number}" for number in range(1000)]
STATES = {"limited": "limit 20", "loading": "status 503", "expired": "status 401", "killed": ""}
OUTAGE_S = 30
SECRET = "whsec_" + "abcd" * 8


@pytest.fixture(scope="module")
def trouble(tmp_path_factory):
    """What was seen during the faults and after them, by queue."""
    with ExitStack() as stack:
        rig = stack.enter_context(closing(Rig(tmp_path_factory.mktemp("trouble"))))
        names = [*STATES, "hooks"]
        servers = {name: stack.enter_context(closing(OpenAIServer(rig, name))) for name in names}
        config = []
        for name, server in servers.items():
            handler = "proxy" if name in STATES else "webhook"
            config += f"[queues.{name}]", f'handler = "{handler}"', f'options.url = "{server.url}"'
            if name in STATES:
                server.start(STATES[name])
        (rig.folder / "jitney.toml").write_text("\n".join([*config, 'options.secret_env = "KEY"']))
        worker = rig.worker(*names, environment=rig.environment | {"KEY": SECRET})

        rows = dict.fromkeys(STATES, ROWS) | {"hooks": [{"prompt": row} for row in ROWS[:20]]}
        rows["killed"] = [*ROWS[:500], *(f"gate back {row}" for row in ROWS[500:])]
        jobs = {name: rig.queue(name).submit_job(rows[name]) for name in names}
        began = time.monotonic()
        until(lambda: len(servers["killed"].requests()) == 500 + 32)
        servers["killed"].kill()
        rig.open("back")
        time.sleep(OUTAGE_S / 2)
        seen = SimpleNamespace(worker=worker, servers=servers, rows=rows)
        seen.status = json.loads(rig.cli("status", "--json").stdout)["queues"]
        seen.table = " ".join(rig.cli("status").stdout.split())
        time.sleep(max(0, began + OUTAGE_S - time.monotonic()))
        for name in ("loading", "expired"):
            servers[name].behave("")
        for name in ("killed", "hooks"):
            servers[name].start()
        seen.outputs = {
            name: list(job.results(return_exceptions=True)) for name, job in jobs.items()
        }
        yield seen


@pytest.mark.parametrize("queue", STATES)
def test_every_row_is_ok(trouble, queue):
    assert [output["text"] for output in trouble.outputs[queue]] == trouble.rows[queue]


def test_every_notice_reaches_a_receiver_that_was_down(trouble):
    assert trouble.outputs["hooks"] == [{"status": 200}] * 20


def test_under_a_limit_fewer_than_a_fifth_of_the_requests_are_refused(trouble):
    refused = [request["refused"] for request in trouble.servers["limited"].requests()]
    assert 0 < sum(refused) < len(refused) / 5


@pytest.mark.parametrize("queue", ["loading", "expired"])
def test_after_the_first_refusals_only_a_few_requests_probe(trouble, queue):
    assert sum(request["refused"] for request in trouble.servers[queue].requests()) < 2 * 33 + 20


@pytest.mark.parametrize(
    ("queue", "reason"),
    [
        ("loading", "the server answered 503"),
        ("expired", "the server answered 401"),
        ("killed", "the server does not answer"),
        ("hooks", "the receiver did not answer"),
    ],
)
def test_status_says_why_a_queue_is_held(trouble, queue, reason):
    assert reason in trouble.status[queue]["workers"][0]["hold"]["reason"]
    assert reason in trouble.table


def test_status_shows_the_pace_under_a_limit(trouble):
    assert trouble.status["limited"]["workers"][0]["requests_per_s"] > 0


def test_held_tasks_count_as_waiting(trouble):
    expired = trouble.status["expired"]
    assert (expired["waiting"] + expired["running"], expired["delayed"]) == (1000, 0)


def test_a_hold_is_logged_once_at_each_end(trouble):
    events = (trouble.worker.events(event) for event in ("queue_held", "queue_resumed"))
    assert [sum(line["queue"] == "expired" for line in lines) for lines in events] == [1, 1]
