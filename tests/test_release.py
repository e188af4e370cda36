"""What each release has stored is read back and finished by this checkout.

The release's own code writes it (support/released), and none of its processes is left when a test
begins. Both sides use only public interfaces, so these tests hold whatever the layout of the keys.
Each test has queues of its own, and starts their worker before it reads, as an upgrade does.
All run once more on a copy in a Cluster, whose migration was killed many times while it was full.
A clone that lacks a release's commit skips them.
"""

import json
import os
import random
import shutil
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy
import pyarrow.parquet
import pytest
import redis
from celery.exceptions import TaskRevokedError

from jitney import (
    BrokerUnavailable,
    QueueFull,
    StreamRestarted,
    TaskFailed,
    TaskNotFound,
    TaskRejected,
)
from jitney.broker.admin.discovery import find_queues
from jitney.broker.migrations import migrate, steps
from jitney.config import ClientSettings
from support.celery_rig import CeleryRig, send
from support.clusters import cluster_node, form_cluster
from support.released.celery_state import APP, times
from support.released.datasets import (
    LONG_ROWS,
    MAPPED,
    ROWS,
    batch_file,
    map_command,
    output_names,
)
from support.released.processes import (
    ECHO,
    SCRIPTED,
    SPELL,
    VECTORS,
    gateway_client,
    json_lines,
)
from support.released.tasks import ODD_ID, ODD_QUEUE, ODD_TENANT, VALUES, numbered
from support.releases import HARD_TO_HOLD, Releases, dump_all, of_layout_1
from support.rig import Counts, Rig
from support.waiting import until

UNENDED_ROWS = ROWS[ROWS.index("gate:a") :]
OUTCOMES_OF_ROWS = ["handler_error" if text == "raise" else text.upper() for text in ROWS]
KEEP = "support.handlers:keep"
since_0_2_0 = pytest.mark.parametrize("stored", ["0.2.0", "0.2.0-killed"], indirect=True)


class Stored(NamedTuple):
    version: str
    server: object
    celery_url: str
    folder: Path
    ids: dict
    """What each function of support/released has returned, under its name."""
    dump: list
    """The keys as the release has left them."""

    @property
    def celery(self):
        """The settings of a worker that serves Celery."""
        urls = dict.fromkeys(["celery_broker_url", "celery_result_backend"], self.celery_url)
        return {"celery": True} | urls


class Killed(BaseException):
    """Ends a migration as a kill would, since nothing catches it."""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return Releases(tmp_path_factory.mktemp("sources"))


def store(version, releases, folder):
    with closing(Rig(folder)) as rig:
        source = releases.folder / version
        ids = releases.run(version, rig, "-m", "support.released", version, source)
        yield Stored(version, rig.main, rig.url, folder, json.loads(ids), dump_all(rig.redis))


@pytest.fixture(scope="module")
def stored_by_0_1_0(releases, tmp_path_factory):
    yield from store("0.1.0", releases, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def stored_by_0_2_0(releases, tmp_path_factory):
    yield from store("0.2.0", releases, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def stored_by_0_2_0_killed(stored_by_0_2_0, tmp_path_factory):
    """Celery cannot use a Cluster, so its broker and backend get a server of their own."""
    with closing(Rig(tmp_path_factory.mktemp("cluster"))) as rig:
        form_cluster(nodes := [cluster_node(rig) for _ in range(3)])
        url = f"redis+cluster://127.0.0.1:{nodes[0].port}"
        with redis.RedisCluster("127.0.0.1", nodes[0].port, protocol=2) as cluster:
            for one in stored_by_0_2_0.dump:
                one.restore(rig.redis if one.is_celerys else cluster)
            for node in nodes:
                node.redis.config_set("maxmemory", 1)
            assert (
                migrate_with_kills(ClientSettings(redis_url=url, celery_broker_url=rig.url)) > 100
            )
            for node in nodes:
                node.redis.config_set("maxmemory", 0)
            left = [key for node in nodes for key in node.redis.scan_iter()]
            assert of_layout_1(left) == []
            server = SimpleNamespace(url=url, redis=cluster)
            yield stored_by_0_2_0._replace(server=server, celery_url=rig.url)


def migrate_with_kills(settings):
    """Steps are atomic, so a kill is felt only between two. They are made as small as can be."""
    chance, commit, kills = random.Random(25), steps.Steps.commit, 0

    def commit_or_die(self):
        has_changes = bool(self._changes)
        commit(self)
        if has_changes and chance.random() < 0.3:
            raise Killed

    with (
        mock.patch.object(steps.Steps, "commit", commit_or_die),
        mock.patch.object(steps, "_MAX_COST", 1),
    ):
        for queue in find_queues(settings.redis_url):
            while True:
                with suppress(Killed):
                    list(migrate(settings, [queue]))
                    break
                kills += 1
    return kills


@pytest.fixture(params=["0.1.0", "0.2.0", "0.2.0-killed"])
def stored(request):
    return request.getfixturevalue(f"stored_by_{request.param.replace('.', '_').replace('-', '_')}")


@pytest.fixture
def rig(stored, tmp_path):
    """A rig on the release's Redis. Its folder is new, so no input is seen and no gate is open."""
    with closing(CeleryRig(tmp_path)) as rig:
        rig.main = stored.server
        yield rig


def upgrade(rig, settings=None, **handlers):
    """Start a worker of this checkout, with a handler for each queue that is named."""
    served = [f"{queue}={handler}" for queue, handler in handlers.items()]
    worker = rig.worker(*served, wait=False, lease_s=3, retry_backoff_s=0.01, **(settings or {}))

    def is_served(queue):
        assert worker.process.poll() is None, worker.output
        with suppress(BrokerUnavailable):  # It has yet to be migrated.
            return any(one.name == worker.name for one in rig.figures(queue).workers.values())

    until(lambda: all(map(is_served, handlers)), what="the worker to migrate its queues")
    worker.await_serving(len(handlers))
    return worker


def outputs(queue, ids):
    return [queue.task(task_id).result(60) for task_id in ids]


def outcomes(job):
    return [getattr(one, "code", one) for one in job.results(return_exceptions=True)]


def upper(texts):
    return [text.upper() for text in texts]


def await_idle(rig, queue):
    def is_idle():
        with suppress(BrokerUnavailable):  # A queue that a chain reaches may be migrated later.
            return rig.counts(queue) == Counts()

    until(is_idle, what=f"{queue} to drain")


def answers(rig, queue, count):
    """The ids in the reply stream "me", once the queue has nothing more to run."""
    rig.results(count, "me", queue)
    await_idle(rig, queue)
    return [result["id"] for result in rig.results(count, "me", queue)]


def command(rig, *args, status=0):
    done = rig.cli(*args)
    assert done.returncode == status, done.stderr
    return json_lines(done.stdout)


def test_waiting_tasks_run_once_in_their_order_under_their_ids(rig, stored):
    upgrade(rig, waiting=SCRIPTED)
    queue, ids = rig.queue("waiting"), stored.ids["waiting"]
    assert outputs(queue, ids.values()) == upper(ids)
    assert queue.submit("first", id="chosen").result(60) == "FIRST"
    assert answers(rig, "waiting", 1) == ["chosen"]

    seen, of_acme = rig.seen(), numbered("acme", 3)
    in_order = ["first", *numbered("many", 40), *numbered("row", 70), "last"]
    assert [text for text in seen if text not in of_acme] == ["urgent", *in_order]
    assert ["last"] in rig.journal()  # It has a batch key of its own.
    assert [text for text in seen[: seen.index("row0")] if text in of_acme] == of_acme


def test_entries_of_the_inbox_are_served_in_their_order(rig, stored):
    upgrade(rig, inbox=SCRIPTED)
    results = {one["id"]: one.get("output") or one["code"] for one in rig.results(4, "me", "inbox")}
    served = {"admitted": '"ADMITTED"', "named": '"NAMED"', stored.ids["inbox"]: '"UNNAMED"'}
    assert results == served | {"odd": "invalid_task"}
    assert rig.seen() == ["admitted", "named", "unnamed"]


def test_the_tasks_of_a_killed_worker_run_once_in_their_order(rig, stored):
    rig.open()
    upgrade(rig, held=SCRIPTED)
    ids = stored.ids["held"]
    assert outputs(rig.queue("held"), ids) == ["GATE:A", "B", "C", "D", "PINNED"]
    assert sorted(answers(rig, "held", 5)) == sorted(ids)
    assert [text for text in rig.seen() if text != "pinned"] == ["gate:a", "b", "c", "d"]


def test_tasks_that_a_stopping_worker_handed_back_stay_ahead_of_later_ones(rig, stored):
    upgrade(rig, handed_back=SCRIPTED)
    assert outputs(rig.queue("handed_back"), stored.ids["handed_back"]) == list("ABCXYZ")
    assert rig.seen() == list("abcxyz")


def test_delayed_tasks_keep_their_times_and_options(rig, stored):
    upgrade(rig, delayed=SCRIPTED)
    queue = rig.queue("delayed")
    assert queue.task("soon").result(60) == "SOON"
    until(lambda: queue.task("stale").status() == "expired")

    (far,) = command(rig, "task", "show", "delayed", "far")
    options = far["options"]
    assert far["status"] == "delayed"
    assert 5_000 < options["delay"] == pytest.approx(options["ttl"] - 10_000, abs=1)
    assert {name: options[name] for name in stored.ids["delayed"]} == stored.ids["delayed"]
    assert queue.task("far").cancel()
    assert rig.seen() == ["soon"]


def test_spent_attempts_still_count(rig):
    upgrade(rig, {"max_attempts": 3, "max_batch_size": 1}, attempts=SCRIPTED)
    once, again = map(rig.queue("attempts").task, ("once", "again"))
    assert (once.result(60), once.details["attempts"]) == ("ONCE", 2)
    with pytest.raises(TaskFailed, match="never again"):
        again.result(60)
    assert rig.seen().count("retry:again") == 2


def test_results_are_read_whole_and_their_ids_stay_taken(rig, stored):
    upgrade(rig, results=SCRIPTED, values=ECHO)
    queue = rig.queue("results")
    ok = queue.task("ok")
    assert (ok.result(0), dict(ok.details)) == ("A", stored.ids["results"] | {"cached": False})
    assert queue.task("large").result(0) == "x" * 100_000
    numpy.testing.assert_equal(rig.queue("values").task("values").result(0), VALUES)
    assert [queue.task(one).status() for one in ("expired", "cancelled")] == [
        "expired",
        "cancelled",
    ]
    with pytest.raises(TaskFailed, match="cannot serve raise") as failure:
        queue.task("failed").result(0)
    assert (failure.value.error_type, "obey" in failure.value.traceback) == ("ValueError", True)

    assert queue.submit("a", id="ok", reply_to="me").result(60) == "A"
    with pytest.raises(TaskRejected) as refusal:
        queue.submit("other", id="ok")
    assert refusal.value.code == "id_conflict"
    assert (answers(rig, "results", 1), rig.seen()) == (["ok"], [])


def test_a_stream_in_mid_flight_gives_its_chunks_and_then_starts_over(rig):
    upgrade(rig, chunks=SPELL)
    queue = rig.queue("chunks")
    assert list(queue.task("ended").stream()) == ["X", "Y"]
    stream = queue.task("cut-off").stream()
    assert list(islice(stream, 2)) == ["GATE:START", "A"]
    rig.open("start")
    rig.open("end")
    with pytest.raises(StreamRestarted):
        next(stream)
    assert list(queue.task("cut-off").stream()) == ["GATE:START", "A", "GATE:END", "B"]


def test_dead_letters_are_listed_as_before_and_can_be_sent_again(rig, stored):
    upgrade(rig, dead=ECHO)
    before, letters = json_lines(stored.ids["dead_letters"]), command(rig, "dead", "list", "dead")
    assert [letter["input"] for letter in before] == ["retry:x", "exit"]
    assert all(old.items() <= new.items() for old, new in zip(before, letters, strict=True))
    new_ids = [line["new_id"] for line in command(rig, "dead", "retry", "dead")]
    assert outputs(rig.queue("dead"), new_ids) == ["retry:x", "exit"]
    assert answers(rig, "dead", 4) == ["retry:x", "exit", *new_ids]


def test_tasks_that_were_in_a_crash_still_run_alone(rig, stored):
    upgrade(rig, {"batch_wait_timeout_ms": 50}, suspect="support.released.handlers:noted")
    assert outputs(rig.queue("suspect"), stored.ids["suspect"]) == ["mate", "exit", "x", "y"]
    assert rig.journal() == [["mate"], ["exit"], ["x", "y"]]


def test_names_that_are_not_text_are_kept(rig, stored):
    rig.open()
    command(rig, "migrate", ODD_QUEUE)
    listed = command(rig, "task", "list", ODD_QUEUE, "--tenant", os.fsdecode(ODD_TENANT))
    assert len(listed) == 1
    upgrade(rig, **{ODD_QUEUE: SCRIPTED, "no\ufffdbreak": SCRIPTED})
    (result,) = rig.results(1, "me", ODD_QUEUE)
    output = '"stage:a+"' if stored.version == "0.1.0" else '"stage:a++"'
    assert (os.fsencode(result["id"]), result["output"]) == (ODD_ID, output)
    assert rig.queue(ODD_QUEUE).task("plain").result(60) == "B"


def test_limits_weights_and_rates_hold_with_no_worker(rig, stored):
    command(rig, "migrate", "limited")
    (status,) = json.loads(rig.cli("status", "limited", "--json").stdout)["queues"].values()
    limits = status["limits"]
    rates = (50, {"acme": 7}) if stored.version != "0.1.0" else (None, {})
    assert (limits["rate_limit"], limits["tenant_rate_limits"]) == rates
    assert limits["tenant_weights"] == {"acme": 3}
    queue = rig.queue("limited")
    queue.submit_many(["a", "b"])
    with pytest.raises(QueueFull):
        queue.submit("c")
    assert queue.submit_job(["a"]).status()["state"] == "running"


@pytest.mark.parametrize("stored", ["0.1.0", "0.2.0"], indirect=True)
def test_a_migration_leaves_no_old_key_and_indexes_that_match_the_records(stored, tmp_path):
    with closing(Rig(tmp_path)) as rig:
        for one in stored.dump:
            one.restore(rig.redis)
        command(rig, "migrate")
        assert of_layout_1(rig.redis.keys()) == []
        for queue in find_queues(rig.url):
            rig.inside(queue).assert_consistent()


def test_the_release_has_left_each_state_that_lasts_only_a_moment(stored_by_0_2_0):
    left = b"\n".join(one.key for one in stored_by_0_2_0.dump if not one.is_empty_stream)
    assert [name for name in HARD_TO_HOLD if name not in left] == []


@since_0_2_0
def test_a_pause_holds_until_it_is_ended(rig):
    upgrade(rig, paused=SCRIPTED)
    rig.await_heartbeat("paused")
    task = rig.queue("paused").task("a")
    assert (task.status(), rig.seen()) == ("waiting", [])
    assert rig.cli("queue", "resume", "paused").stdout == "Resumed the queue 'paused'.\n"
    assert task.result(60) == "A"


@since_0_2_0
def test_a_reload_ends_with_its_workers_and_another_can_be_ordered(rig):
    upgrade(rig, reloaded=SCRIPTED)
    assert rig.admin("reloaded").reload_progress() is None
    assert rig.cli("reload", "reloaded").returncode == 0


@since_0_2_0
def test_chains_go_on_from_wherever_they_were(rig):
    rig.open()
    upgrade(rig, first=SCRIPTED, second=SCRIPTED, before=ECHO, holder=SCRIPTED)
    queue, under_way = rig.queue("first"), numbered("stage:", 5)
    ids = ["stage:ended", *under_way, "stage:unstarted"]
    assert outputs(queue, ids) == [f"{text}++" for text in ids]
    assert rig.queue("before").task("held").result(60) == "GATE:A"
    assert queue.task("unwanted").cancel()
    assert sorted(answers(rig, "first", 7)) == sorted(ids)
    stages = [text for text in rig.seen() if text[:7] in under_way]
    assert stages == [f"{text}+" for text in under_way]


@since_0_2_0
def test_each_notice_arrives_once(rig):
    upgrade(rig, telling=SCRIPTED, told=KEEP)
    until(lambda: len(rig.journal("notices")) >= 7)
    for queue in ("telling", "told"):
        await_idle(rig, queue)
    notices = rig.journal("notices")
    of_tasks = [(notice["id"], notice["output"]) for notice in notices if "output" in notice]
    assert of_tasks == [(text, text.upper()) for text in (*numbered("ended", 5), "unstarted")]
    (of_job,) = (notice for notice in notices if "output" not in notice)
    assert (of_job["state"], of_job["ok"], of_job["failed"]) == ("done", 1, 1)


@since_0_2_0
def test_chains_between_later_stages_and_on_their_way_back_end(rig):
    upgrade(rig, outward=SCRIPTED, inward=SCRIPTED)
    queue = rig.queue("outward")
    for task in map(queue.task, ("back", "midway")):
        assert (task.result(60), task.details["queue"]) == (f"stage:{task.id}+++", "inward")
    assert (answers(rig, "outward", 2), rig.seen()) == (["back", "midway"], ["stage:midway++"])


@since_0_2_0
def test_a_cancel_on_its_way_ends_the_later_stage(rig):
    worker = upgrade(rig, stuck=SCRIPTED)
    await_idle(rig, "unreached")
    assert not worker.events("migration_failed")


@since_0_2_0
def test_notices_that_were_admitted_but_not_acknowledged_arrive_once(rig):
    upgrade(rig, a_source=SCRIPTED, z_source=SCRIPTED, notified=KEEP)
    until(lambda: [one["id"] for one in rig.journal("notices")].count("late") == 2)
    notices = sorted((one["queue"], one["id"]) for one in rig.journal("notices"))
    assert notices == [(f"{q}_source", task) for q in "az" for task in ("early", "late")]


@since_0_2_0
def test_results_that_a_job_had_not_collected_end_it(rig, stored):
    upgrade(rig, uncollected=SCRIPTED, finished=KEEP)
    job = rig.queue("uncollected").job(stored.ids["uncollected"])
    assert (outcomes(job), rig.seen()) == (upper(["gate:a", *numbered("row", 5)]), [])
    (notice,) = until(lambda: rig.journal("notices"))
    assert (notice["id"], notice["state"], notice["ok"]) == (job.id, "done", 6)


@since_0_2_0
def test_a_job_of_several_pages_runs_each_of_its_other_rows_once(rig, stored):
    rig.open()
    upgrade(rig, long_job=SCRIPTED)
    job = rig.queue("long_job").job(stored.ids["long_job"])
    assert outcomes(job) == upper(LONG_ROWS)
    assert rig.seen() == LONG_ROWS[-len(rig.seen()) :]


@since_0_2_0
def test_packed_rows_keep_their_ids_and_only_the_unended_ones_run(rig, stored):
    rig.open()
    upgrade(rig, rows=SCRIPTED)
    queue, ids = rig.queue("rows"), stored.ids["packed_rows"]
    good = [text for text in ROWS if text != "raise"]
    assert outputs(queue, map(ids.get, good)) == upper(good)
    with pytest.raises(TaskFailed, match="cannot serve raise"):
        queue.task(ids["raise"]).result(0)
    await_idle(rig, "rows")
    assert sorted(rig.seen()) == sorted(UNENDED_ROWS)


@since_0_2_0
def test_rows_that_a_stopping_worker_handed_back_run_in_their_order(rig, stored):
    upgrade(rig, rows_back=SCRIPTED)
    await_idle(rig, "rows_back")
    assert rig.seen() == stored.ids["rows_handed_back"] != []


@since_0_2_0
def test_rows_that_a_worker_of_0_1_0_took_back_from_one_of_0_2_0_end(rig, stored):
    rig.open()
    upgrade(rig, mixed=SCRIPTED)
    queue = rig.queue("mixed")
    job = queue.job(stored.ids["reclaimed_rows"])
    assert outcomes(job) == OUTCOMES_OF_ROWS
    assert sorted(rig.seen()) == sorted(UNENDED_ROWS)
    await_idle(rig, "mixed")


@since_0_2_0
def test_a_chain_that_a_client_of_0_1_0_cancelled_leaves_its_stage_and_gives_its_notice(rig):
    upgrade(rig, cancelling=SCRIPTED, mourning=KEEP)
    (notice,) = until(lambda: rig.journal("notices"))
    assert (notice["id"], notice["status"]) == ("away", "cancelled")
    await_idle(rig, "never_served")


@since_0_2_0
def test_a_running_job_ends_with_one_result_for_each_row(rig, stored):
    rig.open()
    upgrade(rig, running_job=SCRIPTED)
    job = rig.queue("running_job").job(stored.ids["running_job"])
    assert outcomes(job) == OUTCOMES_OF_ROWS
    status = job.wait(60)
    assert (status["state"], status["ok"], status["failed"]) == ("done", len(ROWS) - 1, 1)
    assert sorted(rig.seen()) == sorted(UNENDED_ROWS)


@since_0_2_0
def test_jobs_keep_the_model_version_of_their_outputs(rig, stored):
    rig.open()
    upgrade(rig, {"model_version": "june", "mixed_versions": "refuse"}, june=SCRIPTED)
    for name in ("done", "june"):
        status = rig.queue("june").job(stored.ids["versioned_jobs"][name]).wait(60)
        assert (status["state"], status["model_version"]) == ("done", "june")


@since_0_2_0
def test_a_job_does_not_go_on_with_another_model_version(rig, stored):
    rig.open()
    upgrade(rig, {"model_version": "july", "mixed_versions": "refuse"}, july=SCRIPTED)
    status = rig.queue("july").job(stored.ids["versioned_jobs"]["july"]).wait(60)
    assert "changed from june to july" in status["error"]
    assert status["ok"] == ROWS.index("gate:a") - 1


@since_0_2_0
def test_a_done_job_is_fetched_with_its_kept_cells(rig, stored):
    upgrade(rig, jobs=SCRIPTED)
    records = command(rig, "job", "fetch", "jobs", stored.ids["jobs"]["done"], status=3)
    assert [(one["keep"]["name"], one.get("output") or one["code"]) for one in records] == [
        ("Ada", "A"),
        ("Bo", "handler_error"),
        ("Cy", "C"),
    ]


@since_0_2_0
def test_a_job_that_had_not_started_runs(rig, stored):
    upgrade(rig, jobs=SCRIPTED)
    job = rig.queue("jobs").job(stored.ids["jobs"]["unstarted"])
    assert outcomes(job) == upper(numbered("unstarted", 3))
    assert [one["id"] for one in command(rig, "job", "list", "jobs", "--tenant", "acme")] == [
        job.id
    ]


@since_0_2_0
def test_a_cancelled_job_stays_cancelled(rig, stored):
    upgrade(rig, jobs=SCRIPTED)
    job = rig.queue("jobs").job(stored.ids["jobs"]["cancelled"])
    assert (job.status()["state"], job.status()["failed"]) == ("cancelled", 3)


@since_0_2_0
def test_an_incomplete_job_is_known_until_it_is_deleted(rig, stored):
    upgrade(rig, jobs=SCRIPTED)
    job = rig.queue("jobs").job(stored.ids["jobs"]["incomplete"])
    assert job.status()["state"] == "incomplete"
    job.delete()
    with pytest.raises(TaskNotFound):
        job.status()


@since_0_2_0
def test_a_jobs_rows_at_a_later_stage_come_back_to_it(rig, stored):
    upgrade(rig, job_first=SCRIPTED, job_second=SCRIPTED)
    job = rig.queue("job_first").job(stored.ids["job_chain"])
    assert outcomes(job) == [f"{text}++" for text in numbered("stage:", 20)]
    assert rig.seen() == [f"{text}+" for text in numbered("stage:", 20)]


@pytest.fixture
def client(rig):
    """OpenAI's client, with the key of the tenant whose files and batches were stored."""
    rig.open()
    upgrade(rig, vectors=VECTORS)
    command(rig, "migrate", "jobs")  # Its lists need each queue in which it has a job.
    with gateway_client(rig.environment) as client:
        yield client


def embeddings(client, batch_id):
    until(lambda: client.batches.retrieve(batch_id).status == "completed")
    lines = json_lines(client.files.content(client.batches.retrieve(batch_id).output_file_id).text)
    return [(one["custom_id"], one["response"]["body"]["data"][0]["embedding"]) for one in lines]


@since_0_2_0
def test_an_uploaded_file_can_be_read_and_run(stored, client):
    file_id = stored.ids["batches"]["file"]
    assert file_id in [file.id for file in client.files.list()]
    assert client.files.content(file_id).content == batch_file(["a", "bb"])
    batch = client.batches.create(
        input_file_id=file_id, endpoint="/v1/embeddings", completion_window="24h"
    )
    assert embeddings(client, batch.id) == [("a", [1, 0.5]), ("bb", [2, 0.5])]


@since_0_2_0
def test_new_files_are_stored_beside_the_old_ones(stored, client):
    new = client.files.create(file=("new.jsonl", batch_file(["a"])), purpose="batch")
    assert {new.id, stored.ids["batches"]["file"]} <= {file.id for file in client.files.list()}
    assert client.files.delete(new.id).deleted


@since_0_2_0
def test_models_and_batches_are_listed_though_other_queues_may_await_migration(stored, client):
    assert "vectors" in [model.id for model in client.models.list()]
    assert stored.ids["batches"]["running"] in [batch.id for batch in client.batches.list()]


@since_0_2_0
def test_a_completed_batch_and_its_result_files_are_as_they_were(stored, client):
    before = stored.ids["batches"]
    assert client.batches.retrieve(before["done"]["id"]).to_dict() == before["done"]
    files = before["result_files"]
    assert {file_id: client.files.content(file_id).text for file_id in files} == files


@since_0_2_0
def test_a_batch_in_progress_completes(stored, client):
    expected = [(text, [len(text), 0.5]) for text in ("tram", "gate:a", "ferry")]
    assert embeddings(client, stored.ids["batches"]["running"]) == expected


READ_OUTPUTS = {
    "out.jsonl": lambda file: [record["output"] for record in json_lines(file.read_text())],
    "out.npy": lambda file: numpy.load(file).tolist(),
    "out.parquet": lambda file: pyarrow.parquet.read_table(file)["output"].to_pylist(),
}


def test_an_interrupted_map_resumes_where_it_stopped(rig, stored):
    shutil.copytree(stored.folder / "resume_files", rig.folder, dirs_exist_ok=True)
    (rig.folder / "calls").unlink()
    upgrade(rig, resumed=VECTORS)
    for name in output_names(stored.version):
        command(rig, *map_command(name), "--resume")
        assert READ_OUTPUTS[name](rig.folder / name) == [[len(text), 0.5] for text in MAPPED]
    assert not set(rig.seen()) & set(numbered("early", 10))


def test_a_resume_file_still_catches_an_edited_input(rig, stored):
    shutil.copytree(stored.folder / "resume_files", rig.folder, dirs_exist_ok=True)
    table = rig.folder / "in.csv"
    table.write_text(table.read_text().replace("early0", "edited"))
    upgrade(rig, resumed=VECTORS)
    assert (
        "not what the output was made from" in rig.cli(*map_command("out.npy"), "--resume").stderr
    )


def celery_results(rig, stored, *ids):
    app = rig.producer(stored.celery_url, stored.celery_url)
    return [app.AsyncResult(task_id).get(60) for task_id in ids]


def as_written(moments):
    """Times in different zones compare as equal, which their texts do not."""
    return [moment.isoformat() for moment in moments]


def test_admitted_celery_messages_reach_their_callers(rig, stored):
    upgrade(rig, stored.celery, admitted=ECHO)
    ids = ["running", "countdown", "in-the-list"]
    *texts, moments = celery_results(rig, stored, *ids, "waiting")
    assert (texts, as_written(moments)) == (ids, as_written(times(stored.version)))


def test_celery_canvases_go_on(rig, stored):
    rig.open()
    upgrade(rig, stored.celery, canvases=SCRIPTED, bodies=ECHO)
    ids = stored.ids["canvases"]
    ends = celery_results(rig, stored, ids["chord"], ids["chain"], "link")
    assert ends == [["A", "GATE:A", "C"], "stage:x+++", "stage:y++"]
    assert "a" not in rig.seen()


def test_an_undelivered_celery_result_is_delivered_with_its_times(rig, stored):
    upgrade(rig, stored.celery, undelivered=SCRIPTED)
    (moments,) = celery_results(rig, stored, "dated")
    assert (as_written(moments), rig.seen()) == (as_written(times(stored.version)), [])


def test_a_celery_message_that_was_admitted_but_left_on_the_broker_runs_once(rig, stored):
    upgrade(rig, stored.celery, moving=SCRIPTED)
    send(rig.producer(stored.celery_url, stored.celery_url), "later", "moving").get(60)
    assert (celery_results(rig, stored, "moved"), rig.seen()) == (["ONCE"], ["once", "later"])


def test_a_revoked_celery_id_stays_revoked(rig, stored):
    upgrade(rig, stored.celery, revoked=SCRIPTED)
    with pytest.raises(TaskRevokedError):
        send(
            rig.producer(stored.celery_url, stored.celery_url), "a", "revoked", task_id="unwanted"
        ).get(60)


@since_0_2_0
def test_a_celery_error_callback_gets_the_call_that_was_stored_for_it(rig, stored):
    upgrade(rig, stored.celery | {"celery_app": APP}, errback="support.celery_tasks:failing")
    ((task_id, _, call, *_),) = until(lambda: rig.journal("reports"))
    assert (task_id, call) == ("failing", ["any.name", ["own"], {}])
