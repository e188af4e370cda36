"""What a storm's tenants must have used, counted from what was sent and not from what Redis says.

Tenants get new names whenever Redis loses its data. A `map` that is running then may send some of
its rows to the new Redis, so the earlier names are only held to what they have sent in all.
"""

from collections import Counter

from jitney.client.jobs.reading import JobResults

from .storm_chains import LAST
from .storm_maps import CRASHES, RAISES
from .usage import usage_of


class Accounts:
    def __init__(self, url):
        self._url = url
        self._losses = 0
        self._sent = []
        self.checked = 0

    def tenant(self, name, texts, is_chain=False):
        """The name under which to send these texts. They may still be poisoned in their list."""
        tenant = f"{name}{self._losses}"
        self._sent.append((self._losses, tenant, texts, is_chain))
        return tenant

    def lose_data(self):
        """Redis is about to be emptied. Nothing may have been counted twice so far."""
        assert self._excess() == []
        self._losses += 1

    def faults(self):
        """What is wrong once all has ended: each count, what it should be, and what it is."""
        expected, found = self._expected(since=self._losses), self._found()
        self.checked = sum(n for (_, _, kind), n in expected.items() if kind == "tasks")
        return self._excess() + [(k, n, found[k]) for k, n in expected.items() if found[k] < n]

    def cached(self):
        return sum(used.cached for used in usage_of(self._url).values())

    def _excess(self):
        expected = self._expected(since=0)
        return [(key, expected[key], n) for key, n in self._found().items() if n > expected[key]]

    def _expected(self, since):
        counts = Counter()
        for losses, tenant, texts, is_chain in self._sent:
            if losses >= since:
                # Each chain goes through the storm's queue three times, and every third goes on.
                counts["q", tenant, "tasks"] += len(texts) * (3 if is_chain else 1)
                counts["q", tenant, "failed"] += sum(t.startswith((CRASHES, RAISES)) for t in texts)
                counts[LAST, tenant, "tasks"] += len(texts[1::3]) * is_chain
        return counts

    def _found(self):
        counts = Counter()
        for queue in ("q", LAST):
            for tenant, used in usage_of(self._url, queue).items():
                counts[queue, tenant, "tasks"] = used.tasks
                counts[queue, tenant, "failed"] = used.failed
        return counts


def hits_among(tasks, jobs):
    """How many of their results say that they are from the cache. No other inputs are repeated."""
    pages = (page for job in jobs for page in JobResults(job.session, job.id, wait=True))
    rows = sum("cached" in row.fields for page in pages for row in page)
    return rows + sum(task.details["cached"] for task in tasks)
