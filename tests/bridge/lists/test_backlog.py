"""`jitney status`, the metrics and a purge find Celery's lists where the app has put them."""

import json

from support.celery_rig import own_rig
from support.scraping import metric
from support.servers import free_port
from support.waiting import until

rig = own_rig


def flood(rig, settings=None, **conf):
    """Five tasks for a paused queue with room for two. Returns the worker."""
    shout = rig.shop({"shout": "q"}, **conf).tasks["shout"]
    rig.admin().pause(True)
    for priority in (0, 0, 0, 5, 9):
        shout.apply_async(["a"], priority=priority)
    worker = rig.bridged(celery_app="shop", max_queue_size=2, **settings or {})
    until(lambda: rig.admitted() == 2 and rig.figures().waiting == 5)
    return worker


def waiting(rig):
    return json.loads(rig.cli("status", "q", "--json").stdout)["queues"]["q"]["waiting"]


def test_lists_in_another_database_are_counted_and_purged_with_no_worker(rig):
    naming = {"global_keyprefix": "shop:", "sep": ":", "priority_steps": list(range(10))}
    assert flood(rig, broker_url=rig.url[:-1] + "3", broker_transport_options=naming).stop() == 0
    assert waiting(rig) == 5
    assert rig.cli("queue", "purge", "q", "--yes").stdout == "Cancelled 5 tasks.\n"
    assert waiting(rig) == 0


def test_lists_on_another_server_are_counted_through_the_worker(rig):
    broker, port = rig.server("requirepass pw", password="pw"), free_port()
    flood(rig, {"metrics_port": port}, broker_url=broker.url.replace("//", "//:pw@"))
    assert waiting(rig) == 5
    until(lambda: metric(port, "queue_waiting") == 5)


def test_a_purge_of_lists_on_another_server_asks_for_its_url(rig):
    broker = rig.server()
    flood(rig, broker_url=broker.url)
    purge = "queue", "purge", "q", "--yes"
    assert "set celery_broker_url" in rig.cli(*purge).stderr
    assert rig.cli(*purge, JITNEY_CELERY_BROKER_URL=broker.url).stdout == "Cancelled 5 tasks.\n"
