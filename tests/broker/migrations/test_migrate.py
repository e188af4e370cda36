"""When and how a queue of 0.2.0 is migrated. tests/test_release.py checks what comes over."""

import json
import random
import subprocess

import pytest

from jitney import BrokerUnavailable
from jitney.broker.migrations import migrate
from jitney.config import ClientSettings
from support.manual import follow
from support.releases import Releases, of_layout_1
from support.rig import SCRIPTED, Counts, launcher
from support.scraping import get, metric
from support.servers import free_port
from support.waiting import until

pytestmark = pytest.mark.install

OLD_WORKER = "-m", "jitney.cli", "worker", SCRIPTED, "--name", "old", "--instances", "cpu"
SUBMIT = """
import jitney, sys
name, count = sys.argv[1], int(sys.argv[2])
with jitney.Queue(name) as queue:
    for start in range(0, count, 10000):
        tasks = queue.submit_many(map(str, range(start, min(count, start + 10000))))
        print(tasks[0].id, tasks[-1].id)
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return Releases(tmp_path_factory.mktemp("sources"))


@pytest.fixture
def old_submit(rig, releases):
    """Has 0.2.0 submit the texts "0", "1" and so on. Returns some of their ids, in order."""

    def submit(queue="q", count=1, **expected):
        return releases.run("0.2.0", rig, "-c", SUBMIT, queue, str(count), **expected).split()

    return submit


@pytest.fixture
def start(rig):
    """Starts a command of this checkout, and returns it with a function that gives its output."""
    started = []

    def start(*args):
        log = rig.folder / f"command-{len(started)}.log"
        with log.open("wb") as file:
            streams = {"stdout": file.fileno(), "stderr": file.fileno()}
            started.append(launcher.start(args, rig.folder, rig.environment, **streams))
        return started[-1], log.read_text

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_the_command_migrates_every_queue_once(rig, old_submit):
    old_submit("a")
    old_submit("b")
    rig.queue("new").submit("x")
    rig.xadd("inbox_only", input='"x"')
    assert rig.cli("migrate").stdout == "Migrated the queue 'a'.\nMigrated the queue 'b'.\n"
    assert rig.cli("migrate").stdout == "No queue needed a migration.\n"
    assert [rig.counts(queue).waiting for queue in ("a", "b", "new", "inbox_only")] == [1] * 4


def test_the_documented_upgrade_keeps_the_tasks_and_its_backup_leads_back(
    rig, releases, old_submit, monkeypatch
):
    monkeypatch.chdir(rig.folder)
    task_id, _ = old_submit()
    with follow("deployment.md", rig) as page:
        assert page.sh("jitney migrate")[1] == "Migrated the queue 'q'.\n"
    rig.worker()
    assert rig.queue().task(task_id).result(60) == "0"

    backup = rig.server(f"dir {rig.folder}", "dbfilename before-upgrade.rdb", "appendonly no")
    shown = "task", "show", "q", task_id, "--redis-url", backup.url
    assert '"waiting"' in releases.run("0.2.0", rig, "-m", "jitney.cli", *shown)


def test_the_command_refuses_a_queue_that_does_not_exist(rig):
    done = rig.cli("migrate", "typo")
    assert (done.returncode, "no queue named 'typo' exists" in done.stderr) == (1, True)
    assert rig.redis.dbsize() == 0


def test_the_command_migrates_the_queues_that_chains_will_reach(rig, releases, old_submit):
    old_submit("later")
    old_submit("unrelated")
    releases.run("0.2.0", rig, "-c", "import jitney; jitney.Queue('q').submit(1, then=['later'])")
    assert (
        rig.cli("migrate", "q").stdout == "Migrated the queue 'q'.\nMigrated the queue 'later'.\n"
    )


def test_an_old_client_is_refused_afterwards(rig, old_submit):
    old_submit()
    rig.cli("migrate")
    assert "upgrade jitney" in " ".join(old_submit(status=1))
    assert rig.counts() == Counts(waiting=1)


def test_an_old_worker_is_refused_afterwards(rig, releases, old_submit):
    old_submit()
    rig.cli("migrate")
    assert "upgrade jitney" in releases.run("0.2.0", rig, *OLD_WORKER, status=1)
    assert (rig.counts(), rig.seen()) == (Counts(waiting=1), [])


def test_clients_and_commands_name_the_command_and_change_nothing(rig, old_submit):
    (task_id, _) = old_submit()
    before, queue = rig.inside().key_names(), rig.queue()
    for call in (lambda: queue.submit("a"), queue.task(task_id).status, queue.job("a").status):
        with pytest.raises(BrokerUnavailable, match="jitney migrate q"):
            call()
    for args in (["status"], ["dead", "list", "q"], ["job", "list", "q"], ["task", "list", "q"]):
        done = rig.cli(*args)
        assert (args, done.returncode, "jitney migrate q" in done.stderr) == (args, 1, True)
    assert rig.inside().key_names() == before
    rig.cli("migrate")
    assert queue.task(task_id).status() == "waiting"


def test_status_shows_the_other_queues_beside_one_that_is_not_migrated(rig, old_submit):
    old_submit()
    rig.queue("new").submit("a")
    done = rig.cli("status", "--json")
    assert (done.returncode, "jitney migrate q" in done.stderr) == (1, True)
    assert {name: one["waiting"] for name, one in json.loads(done.stdout)["queues"].items()} == {
        "new": 1
    }


def test_a_gateway_and_an_exporter_serve_a_queue_from_when_it_is_migrated(rig, old_submit, start):
    (task_id, _), gateway, exporter = old_submit(), free_port(), free_port()
    _, gateways_log = start("gateway", "--port", str(gateway))
    _, exporters_log = start("exporter", "--metrics-port", str(exporter))
    path = f"/queues/q/tasks/{task_id}"
    until(lambda: get(gateway, path)[0] and get(exporter, "/metrics")[0])
    assert get(gateway, path)[0] == 503
    assert metric(exporter, "queue_readable", queue="q") == 0
    until(lambda: all("jitney migrate q" in log() for log in (gateways_log, exporters_log)))
    rig.cli("migrate")
    assert get(gateway, path)[0] == 202
    assert metric(exporter, "queue_waiting", queue="q") == 1


def test_a_migration_waits_for_a_live_old_worker_and_says_why(rig, releases, old_submit, start):
    with releases.start("0.2.0", rig, *OLD_WORKER, stderr=subprocess.DEVNULL) as old:
        try:
            old_submit()
            until(rig.seen)
            worker, (command, output) = rig.worker(wait=False), start("migrate")
            (waits,) = until(lambda: worker.events("migration_waits"))
            assert "waiting for 'old' to stop" in waits["reason"]
            until(lambda: waits["reason"] in output())
            old_submit()
            until(lambda: len(rig.seen()) == 2, what="the old worker to go on serving")
            rig.xadd(input='"plain"', reply_to="me")
        finally:
            old.terminate()
    assert command.wait(60) == 0
    assert rig.queue().submit("new").result(60) == "NEW"
    assert [one["output"] for one in rig.results(1, "me")] == ['"PLAIN"']


def test_a_worker_that_waits_for_an_old_one_stops_when_it_is_told_to(rig, releases, old_submit):
    with releases.start("0.2.0", rig, *OLD_WORKER, stderr=subprocess.DEVNULL) as old:
        try:
            old_submit()
            until(rig.seen)
            worker = rig.worker(wait=False)
            until(lambda: worker.events("migration_waits"))
            assert worker.stop() == 0
        finally:
            old.terminate()


def test_a_running_worker_migrates_a_destination_that_an_old_producer_has_made(rig, old_submit):
    worker = rig.worker()
    old_submit("later")
    rig.queue().submit("a", then=["later"])
    until(lambda: [one["queue"] for one in worker.events("migrated")] == ["later"])
    until(lambda: rig.counts("later") == Counts(waiting=2))


def test_two_migrations_that_are_killed_at_random_lose_and_double_nothing(rig, old_submit, start):
    ids, chance = old_submit(count=10_000), random.Random(25)
    for _ in range(3):
        goal = calls_of_scripts(rig) + chance.randrange(5, 20)
        both = [start("migrate")[0] for _ in range(2)]
        until(lambda goal=goal: calls_of_scripts(rig) >= goal)
        for process in both:
            process.kill()
            process.wait()
        rig.xadd(input='"plain"')
    for process, output in [start("migrate") for _ in range(2)]:
        assert process.wait(60) == 0, output()
    assert of_layout_1(rig.redis.keys()) == []
    rig.worker(max_batch_size=512)
    assert rig.queue().task(ids[-1]).result(60) == "9999"
    rig.assert_drained()
    assert rig.seen() == [*map(str, range(10_000)), *["plain"] * 3]


def test_a_migration_that_another_has_overtaken_is_not_upset_by_the_new_data(
    rig, releases, old_submit
):
    with releases.start("0.2.0", rig, *OLD_WORKER, stderr=subprocess.DEVNULL) as old:
        try:
            old_submit()
            until(rig.seen)
        finally:
            old.terminate()
    settings = ClientSettings(redis_url=rig.url)
    slow = migrate(settings, ["q"])
    assert next(slow).state == "migrating"
    list(migrate(settings, ["q"]))
    assert [progress.state for progress in slow] == ["migrated"]


def calls_of_scripts(rig):
    return rig.redis.info("commandstats")["cmdstat_evalsha"]["calls"]


def test_the_command_works_on_a_full_redis(rig, old_submit):
    ids = old_submit(count=1000)
    rig.redis.config_set("maxmemory", 1)
    assert rig.cli("migrate").stdout == "Migrated the queue 'q'.\n"
    assert rig.counts() == Counts(waiting=1000)
    assert [rig.queue().task(task_id).status() for task_id in ids] == ["waiting"] * 2
