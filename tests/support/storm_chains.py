"""The chains in a storm's load, and their notices.

Each goes through the storm's queue three times. Half go on to a queue that is served only once the
storm is over, and nobody serves the notices. So all that those two were given can be counted.
"""

import contextlib
from collections import Counter

from .checker import faults_in
from .waiting import until

AUDIT, LAST, NOTICES = "jitney:{q}:results:chains", "last", "notices"


class Chains:
    def __init__(self, rig, queue):
        self.outputs, self.jobs = {}, {}
        """What each task and each job should give, since Redis last lost its data."""
        self.faults_met = self.checked = 0
        self._rig, self._queue = rig, queue

    def submit(self, texts, **options):
        texts = [f"stage:{text}" for text in texts]
        for own, then in ((texts[::3], ["q", "q"]), (texts[1::3], ["q", "q", LAST])):
            route = {"then": then, "notify": NOTICES, "reply_to": "chains"}
            for text, task in zip(
                own, self._queue.submit_many(own, **route, **options), strict=True
            ):
                self.outputs[task.id] = text + "+" * (1 + len(then))
        job = self._queue.submit_job(texts[2::3], then=["q", "q"], notify=NOTICES, **options)
        named = {"queue": "q"} | ({"tenant": options["tenant"]} if options.get("tenant") else {})
        self.jobs[job] = [text + "+++" for text in texts[2::3]], named

    def note_fault(self):
        self.faults_met += self._rig.inside().tasks_with_routes() > len(self._given(LAST))

    @contextlib.contextmanager
    def losing_data(self):
        """Redis is emptied inside this block. Nothing may have come twice, or be wrong, by then."""
        faults = faults_in(self._rig.redis, AUDIT, self.outputs)
        assert [fault for fault in faults if fault[0] != "lost"] + self._doubled() == []
        self.checked += len(self.outputs) - len(faults)
        yield
        self.outputs, self.jobs = {}, {}

    def finish(self, mend):
        """Wait for all that goes to the last stage, and then serve it."""
        count = sum(output.endswith("++++") for output in self.outputs.values())
        until(lambda: mend() or len(self._given(LAST)) >= count, 120)
        assert self._doubled() == []
        self._rig.worker(f"{LAST}=support.handlers:Scripted")
        count = len(self.outputs) + len(self.jobs)
        until(lambda: mend() or len(self._given(NOTICES)) >= count, 120)
        self.checked += len(self.outputs)

    def faults(self):
        """What is wrong, once they have finished, as a kind and an id."""
        faults = faults_in(self._rig.redis, AUDIT, self.outputs) + self._doubled()
        told = {notice["id"]: notice for notice in self._given(NOTICES)}
        for task_id, output in self.outputs.items():
            if told.get(task_id, {}).get("output") != output:
                faults.append(("notice", task_id))
        for job, (outputs, named) in self.jobs.items():
            if (list(job.results()), told.get(job.id)) != (outputs, job.status() | named):
                faults.append(("job", job.id))
        return faults

    def _doubled(self):
        given = Counter(self._given(LAST) + [notice["id"] for notice in self._given(NOTICES)])
        return [("given twice", name) for name, count in given.items() if count > 1]

    def _given(self, queue):
        return self._rig.inside(queue).waiting_inputs()
