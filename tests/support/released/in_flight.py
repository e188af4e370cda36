"""Results between two steps that follow each other at once, unless Redis refuses the second."""

from pathlib import Path

from jitney import Queue

from ..waiting import until
from .processes import (
    SCRIPTED,
    allow,
    await_event,
    await_seen,
    await_waiting,
    killed_worker,
    run,
    status,
    stopped_worker,
)
from .tasks import numbered


def _only(*queues):
    """The flags of a worker or a command that can reach no other queue."""
    return allow("-".join(queues), "+@all", *(f"~*{{{queue}}}*" for queue in queues))


def between_stages(version):
    """One chain has left its second stage for its third, and one is on its way back from that."""
    later = ["middle", "inward"]
    with Queue("outward") as queue:
        with stopped_worker(f"outward={SCRIPTED}", f"middle={SCRIPTED}"):
            queue.submit("stage:back", id="back", then=later, reply_to="me")
            await_waiting("inward", 1)
        with stopped_worker(f"outward={SCRIPTED}"):
            queue.submit("stage:midway", id="midway", then=later, reply_to="me")
            await_waiting("middle", 1)
    for stage in later:
        with stopped_worker(f"{stage}={SCRIPTED}", *_only(stage)):
            await_waiting(stage, 0)


def cancel(version):
    """A job is cancelled while its row is at a later stage, which has yet to hear of that."""
    with Queue("stuck") as queue, stopped_worker(f"stuck={SCRIPTED}"):
        job = queue.submit_job(["a"], then=["unreached"])
        await_waiting("unreached", 1)
    run("job", "cancel", "stuck", job.id, *_only("stuck"))
    assert status("unreached")["waiting"] == 1


def unacknowledged(version):
    """Notices have been admitted, but no replica has confirmed them, so they are sent again.

    Queues are migrated in the order of their names. So one source goes before its destination,
    and one after it.
    """
    sources = "a_source", "z_source"
    served = (f"{source}={SCRIPTED}" for source in sources)
    with killed_worker(*served, "--min-replicas", "1") as worker:
        for source in sources:
            with Queue(source) as queue:
                queue.submit("a", id="early", notify="notified").result(60)
        await_event(worker, "worker", "delivery_put_off")
        await_waiting("notified", 2)
    for source in sources:
        with Queue(source) as queue:
            queue.submit("b", id="late", notify="notified")


def uncollected(version):
    """The worker ends the last rows of a job, but may not run the script that collects them."""
    login = allow("collector", "~*", "+@all")
    with killed_worker(f"uncollected={SCRIPTED}", *login), Queue("uncollected") as queue:
        job = queue.submit_job(["gate:a", *numbered("row", 5)], notify="finished")
        await_seen("row4")
        allow("collector", "-llen")
        Path("gate-a").touch()
        until(lambda: not run("task", "list", "uncollected", "--status", "running"))
    return job.id
