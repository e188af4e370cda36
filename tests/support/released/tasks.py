"""Single tasks in each of their states. Each function uses queues of its own."""

from itertools import islice
from pathlib import Path

import numpy

from jitney import Queue

from ..waiting import until
from .processes import (
    ECHO,
    RETRY_AT_THE_STOP,
    SCRIPTED,
    SPELL,
    await_event,
    await_seen,
    await_waiting,
    connect,
    killed_worker,
    run,
    started,
    status,
    stopped_worker,
)

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
VALUES = {"vector": numpy.float32([[1, 2.5]]), "bytes": b"\x00\xff", "text": "Café"}
ODD_QUEUE, ODD_ID, ODD_TENANT = "odd[*]\\é", b"\xff id\n", b'\xfe a/"b'


def numbered(stem, count):
    return [f"{stem}{number}" for number in range(count)]


def serve_once(queue, *flags):
    """Have a worker store its limits in the queue, and go."""
    with stopped_worker(f"{queue}={SCRIPTED}", *flags), Queue(queue) as client:
        client.submit("warm-up").result(60)


def abandon_map(queue, texts, waiting_before=0):
    """Leave the rows of a `jitney map` that was killed."""
    Path("rows.txt").write_text("\n".join(texts))
    with started("map", queue, "rows.txt"):
        await_waiting(queue, waiting_before + len(texts))


def xadd(queue, **fields):
    with connect() as client:
        return client.xadd(f"jitney:{{{queue}}}:tasks", fields).decode()


def waiting(version):
    serve_once("waiting")
    with Queue("waiting") as queue:
        tasks = {"first": queue.submit("first", id="chosen", reply_to="me")}
        texts = numbered("many", 40)
        tasks |= zip(texts, queue.submit_many(texts), strict=True)
        abandon_map("waiting", numbered("row", 70), waiting_before=41)
        tasks["last"] = queue.submit("last", batch_key="own")
        texts = numbered("acme", 3)
        tasks |= zip(texts, queue.submit_many(texts, tenant="acme"), strict=True)
        tasks["urgent"] = queue.submit("urgent", priority="high")
    return {text: task.id for text, task in tasks.items()}


def inbox(version):
    """A client that looks up an unknown id admits the inbox, so one entry is past it already."""
    xadd("inbox", input='"admitted"', id="admitted", reply_to="me")
    with Queue("inbox") as queue:
        assert queue.task("admitted").status() == "waiting"
    xadd("inbox", input='"named"', id="named", reply_to="me")
    xadd("inbox", input='"odd"', id="odd", reply_to="me", priority="soon")
    return xadd("inbox", input='"unnamed"', reply_to="me")


def held(version):
    with killed_worker(f"held={SCRIPTED}"), Queue("held") as queue:
        running = queue.submit("gate:a", reply_to="me")
        await_seen("gate:a")
        behind = queue.submit_many(list("bcd"), reply_to="me")
        pinned = queue.submit("pinned", instance="old/0", reply_to="me")
        until(lambda: running.status() == "running" and status("held")["deferred"] >= 3)
    return [task.id for task in (running, *behind, pinned)]


def handed_back(version):
    with stopped_worker(f"handed_back={SCRIPTED}"), Queue("handed_back") as queue:
        queue.submit("gate:stop")
        await_seen("gate:stop")
        tasks = queue.submit_many(list("abc"))
        until(lambda: status("handed_back")["deferred"] == 3)
    with Queue("handed_back") as queue:
        tasks += queue.submit_many(list("xyz"))
    return [task.id for task in tasks]


def delayed(version):
    options = {"tenant": "acme", "priority": "low", "size": 3, "batch_key": "k", "stream": True}
    if version != "0.1.0":
        options |= {"result_ttl": 600, "traceparent": TRACEPARENT, "then": ["b"], "notify": "c"}
    with Queue("delayed") as queue:
        queue.submit("soon", id="soon", delay=1)
        queue.submit("stale", id="stale", delay=10_000, ttl=1)
        queue.submit("far", id="far", delay=10_000, ttl=20_000, **options)
    return options


def attempts(version):
    with Queue("attempts") as queue:
        queue.submit("once", id="once")
        queue.submit("retry:again", id="again")
    with stopped_worker(f"attempts={RETRY_AT_THE_STOP}"):
        await_seen("retry:again")


def results(version):
    with (
        stopped_worker(f"results={SCRIPTED}", f"values={ECHO}"),
        Queue("results") as queue,
        Queue("values") as values,
    ):
        ok = queue.submit("a", id="ok", reply_to="me")
        ok.result(60)
        values.submit(VALUES, id="values").result(60)
        queue.submit("huge:100000", id="large").result(60)
        assert queue.submit("x", id="cancelled", delay=10_000).cancel()
        expired = queue.submit("x", id="expired", delay=10_000, ttl=0.01)
        failed = queue.submit("raise", id="failed")
        until(lambda: (expired.status(), failed.status()) == ("expired", "error"))
    return dict(ok.details)


def chunks(version):
    Path("gate-start").touch()
    with killed_worker(f"chunks={SPELL}"), Queue("chunks") as queue:
        queue.submit("x y", id="ended", stream=True).result(60)
        cut_off = queue.submit("gate:start a gate:end b", id="cut-off", stream=True)
        assert list(islice(cut_off.stream(), 2)) == ["GATE:START", "A"]


def dead_letters(version):
    with stopped_worker(f"dead={SCRIPTED}", "--max-attempts", "1"), Queue("dead") as queue:
        for text in ("retry:x", "exit"):
            task = queue.submit(text, id=text, tenant="acme", reply_to="me")
            until(lambda task=task: task.status() == "error")
    return run("dead", "list", "dead")


def suspect(version):
    """Two tasks crash an instance together, and no other can load before the worker stops."""
    with Queue("suspect") as queue:
        with stopped_worker(f"suspect={SCRIPTED}") as worker:
            queue.submit("gate:a")
            await_seen("gate:a")
            tasks = queue.submit_many(["mate", "exit"])
            until(lambda: status("suspect")["deferred"] == 2)
            Path("break-loads").touch()
            Path("gate-a").touch()
            await_event(worker, "worker", "instance_lost")
        return [task.id for task in tasks + queue.submit_many(["x", "y"])]


def odd_names(version):
    """Bytes that are not text, and a queue whose name is a pattern. A look-up admits the inbox."""
    then = {"then": '["no\u00a0break"]'} if version != "0.1.0" else {}
    xadd(ODD_QUEUE, input='"stage:a"', id=ODD_ID, tenant=ODD_TENANT, reply_to="me", **then)
    xadd(ODD_QUEUE, input='"b"', id="plain", batch_key=b"\xfd")
    with Queue(ODD_QUEUE) as queue:
        assert queue.task("plain").status() == "waiting"


def limits(version):
    rates = "--rate-limit", "50", "--tenant-rate-limits", "acme=7"
    flags = "--max-queue-size", "2", "--tenant-weights", "acme=3"
    serve_once("limited", *flags, *(rates if version != "0.1.0" else ()))


def pause(version):
    with stopped_worker(f"paused={SCRIPTED}"), Queue("paused") as queue:
        run("queue", "pause", "paused")
        queue.submit("a", id="a")


def reload(version):
    with stopped_worker(f"reloaded={SCRIPTED}"):
        run("reload", "reloaded")


def chains(version):
    """The second stage has room for two tasks, so the other outputs wait in the first."""
    serve_once("second", "--max-queue-size", "2")
    with Queue("first") as queue:

        def chain(text):
            return queue.submit(text, id=text, then=["second"], reply_to="me")

        with stopped_worker(f"first={SCRIPTED}"):
            queue.submit("stage:ended", id="stage:ended", then=["first"], reply_to="me").result(60)
            for text in numbered("stage:", 5):
                chain(text)
            await_seen("stage:4")
            await_waiting("second", 2)
        chain("stage:unstarted")
        queue.submit("unwanted", id="unwanted", then=["unserved"])
    with killed_worker(f"holder={SCRIPTED}", f"before={ECHO}"), Queue("before") as queue:
        queue.submit("gate:a", id="held", then=["holder"])
        await_seen("gate:a")


def notices(version):
    """The queue that is told has room for two notices, so the others wait for it."""
    serve_once("told", "--max-queue-size", "2")
    with Queue("telling") as queue:
        with stopped_worker(f"telling={SCRIPTED}"):
            for text in numbered("ended", 5):
                queue.submit(text, id=text, notify="told").result(60)
            await_waiting("told", 2)
        queue.submit("unstarted", id="unstarted", notify="told")
        queue.submit_job(["a", "raise"], notify="told")
