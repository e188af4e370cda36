"""A rig with stock Celery beside it: producers, a worker, and Flower."""

import base64
import json
import os
import subprocess
import sys
import urllib.error
import urllib.parse
from unittest import mock

import pytest
from celery import Celery

from .celery_layout import CeleryInside
from .rig import Counts, Rig
from .scraping import HTTP
from .servers import free_port
from .waiting import until

CELERY = [sys.executable, "-m", "celery"]
SHOP = """
import datetime
from celery import Celery

app = Celery("shop", set_as_current=False)
app.conf.update({conf!r})

@app.task(name="shout", shared=False)
def shout(text):
    return "run by Celery"

@app.task(name="send_mail", shared=False)
def send_mail(address):
    return f"sent to {{address}}"
"""


class CeleryRig(Rig):
    def bridged(self, *handlers, zone="America/Los_Angeles", **settings):
        with mock.patch.dict(os.environ, TZ=zone):
            return self.worker(*handlers, celery=True, **settings)

    def producer(self, broker=None, backend=None, **conf):
        app = Celery(broker=broker or self.url, backend=backend or self.url, set_as_current=False)
        app.conf.update(timezone="Asia/Kolkata", **conf)
        return self._closed_at_end(app)

    def _closed_at_end(self, app):
        def close():
            # A result that is collected after its server has gone would try to unsubscribe.
            consumer = app.backend.result_consumer
            consumer.stop()
            consumer.cancel_for = lambda _: None
            app.close()

        self._cleanup.callback(close)
        return app

    def celery(self, *args):
        command = [*CELERY, "-b", self.url, *args]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    def stock_worker(self, app=None, queue="stock"):
        """With no `app`, the one of support.celery_tasks on the rig's Redis."""
        ours = ["support.celery_tasks", "-b", self.url, "--result-backend", self.url]
        app = ["-A", *([app] if app else ours)]
        self._spawn("stock", *app, "worker", "-P", "solo", "-Q", queue, "-n", "stock@here")

    def shop(self, routes=None, **conf):
        """Write the module `shop`, and return its app for this process to send with."""
        conf = {"broker_url": self.url, "result_backend": self.url, "task_routes": routes} | conf
        (self.folder / "shop.py").write_text(source := SHOP.format(conf=conf))
        exec(source, module := {"__name__": "shop"})
        return self._closed_at_end(module["app"])

    def dead_letters(self, queue="q"):
        return [json.loads(line) for line in self.cli("dead", "list", queue).stdout.splitlines()]

    def flower(self):
        port = free_port()
        flags = ["--address=127.0.0.1", f"--port={port}"]
        self._spawn("flower", "-b", self.url, "flower", *flags, FLOWER_UNAUTHENTICATED_API="true")
        return Flower(port)

    def inside(self, queue="q"):
        return CeleryInside(self.redis, queue)

    def admitted(self, queue="q"):
        return self.inside(queue).undelivered()

    def assert_delivered(self, queue="q"):
        """Nothing is left of any Celery task but what expires."""
        inside = self.inside(queue)
        until(lambda: self.counts(queue) == Counts(), what="the queue to drain")
        until(lambda: not self.figures(queue).held, what="delivery")
        inside.assert_consistent()
        assert not inside.never_expiring(inside.stored_for_celery())

    def _spawn(self, name, *args, **variables):
        environment = self.environment | {"TZ": "Asia/Tokyo", "C_FORCE_ROOT": "1"} | variables
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [*CELERY, *args], cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)


@pytest.fixture(name="rig")
def own_rig(tmp_path):
    """A module whose tests each need a rig of their own says `rig = own_rig`."""
    rig = CeleryRig(tmp_path)
    yield rig
    rig.close()


class Flower:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def page(self, path, data=None):
        body = None if data is None else urllib.parse.urlencode(data).encode()
        with HTTP.open(self.url + path, body, timeout=60) as response:
            return response.read().decode()

    def post(self, path, **data):
        return json.loads(self.page(f"/api/{path}", data))

    def workers(self):
        """The rows of the Workers page; none until Flower is up."""
        try:
            return json.loads(self.page("/workers?json=1"))["data"]
        except urllib.error.URLError:
            return []

    def worker(self, name):
        return next((row for row in self.workers() if row["hostname"] == f"jitney@{name}"), {})

    def await_online(self, name):
        until(lambda: self.worker(name).get("status"), what=f"{name} to be online")

    def tasks(self):
        return json.loads(self.page("/api/tasks"))

    def ended(self, ids):
        def look():
            tasks = self.tasks()
            mine = [tasks.get(task_id, {}) for task_id in ids]
            over = ("SUCCESS", "FAILURE", "REVOKED")
            return all(task.get("state") in over and task["name"] for task in mine) and mine

        return until(look, what="Flower to see the tasks end")


def await_listening(app, name):
    """A command that is sent before the worker listens is never answered."""
    until(lambda: app.control.ping([f"jitney@{name}"], timeout=0.5), what=f"{name} to answer")


def send(app, text, queue="q", **options):
    return app.send_task("any.name", args=[text], queue=queue, **options)


def reserved(app, name="w0"):
    """The tasks that the worker holds unstarted, as it says itself. Redis knows of them sooner."""
    return app.control.inspect([f"jitney@{name}"], 60).reserved()[f"jitney@{name}"]


def message(body, content_type="application/json", **headers):
    """A list item as a producer in another language might write it."""
    encoded = base64.b64encode(body if isinstance(body, bytes) else json.dumps(body).encode())
    envelope = {"body": encoded.decode(), "content-type": content_type, "headers": headers}
    return json.dumps(envelope | {"properties": {"body_encoding": "base64"}})
