"""Finding, cancelling and deleting a queue's jobs."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from ...base.errors import JitneyError, TaskNotFound
from ...broker import jobs
from ...broker.jobs import JobInfo, JobStatus
from ...broker.redis.calls import Call, pages, scan_all
from ..session import Session

_ID = re.compile(r"[0-9a-z]{1,64}")


class Jobs:
    """The jobs of one queue. A `tenant` of None stands for all, and "" for jobs that have none."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._keys = session.keys

    def info(self, job_id: str, patient: bool = False) -> JobInfo:
        """Raises TaskNotFound."""
        check_id(self._keys.queue, job_id)
        (info,) = self._session.call(jobs.describe(self._keys, [job_id]), patient)
        if info is None:
            raise not_found(self._keys.queue, job_id)
        return info

    def complete_info(self, job_id: str) -> JobInfo:
        """Also raises if the job is incomplete."""
        info = self.info(job_id)
        check_complete(info.status)
        return info

    def ids(self, tenant: str | None = None) -> list[str]:
        """Oldest first, since an id begins with the time. Some may just have expired."""
        return ids_of(self._session, partial(jobs.scan, self._keys), tenant)

    def oldest_first(self, tenant: str | None = None) -> Iterator[JobInfo]:
        for page in pages(self.ids(tenant), len):
            yield from filter(None, self._session.call(jobs.describe(self._keys, page)))

    def stored_bytes(self, tenant: str) -> int:
        """What the tenant's jobs count against `max_tenant_job_bytes`."""
        return self._session.call(jobs.stored_bytes(self._keys, tenant))

    def annotate(self, job_id: str, old: bytes, new: bytes, drop_results: bool = False) -> bool:
        """Replace a job's metadata if it is still `old`. Returns whether it is now `new`."""
        return self._session.call(jobs.annotate(self._keys, job_id, old, new, drop_results))

    def cancel(self, job_id: str) -> JobInfo:
        self.info(job_id)
        self._stop(job_id)
        return self.info(job_id)

    def cancel_all(self, tenant: str | None = None) -> int:
        """Returns how many rows were cancelled."""
        unended = [one.status["id"] for one in self.oldest_first(tenant) if not one.ended_at]
        return sum(map(self._stop, unended))

    def delete(self, job_id: str) -> None:
        if _ID.fullmatch(job_id):
            self._stop(job_id, delete=True)

    def _stop(self, job_id: str, delete: bool = False) -> int:
        """Its rows leave the queue before this returns, whether or not any worker is there."""
        cancel = jobs.cancel(self._keys, job_id, delete)
        count, has_more = self._session.call(cancel)
        while has_more:
            has_more = self._session.call(cancel).has_more
        if count:
            self._session.stages.deliver_if_unserved()
        return count


def ids_of(
    session: Session,
    scan: Callable[[bytes], Call[tuple[bytes, dict[str, str]]]],
    tenant: str | None,
) -> list[str]:
    """The sorted ids that a scan of an index finds for one tenant, or for all."""
    found = scan_all(lambda cursor: session.call(scan(cursor)))
    return sorted({name for page in found for name, own in page.items() if tenant in (None, own)})


def check_id(queue: str, job_id: str) -> None:
    """An id becomes part of a key, so one that no job could have is never sent."""
    if not _ID.fullmatch(job_id):
        raise not_found(queue, job_id)


def check_complete(status: JobStatus) -> None:
    if status["state"] == "incomplete":
        raise JitneyError(
            f"the job {status['id']!r} is incomplete: its submit was cut off, or is still under way"
        )


def not_found(queue: str, job_id: str) -> TaskNotFound:
    return TaskNotFound(
        f"the queue {queue!r} has no job {job_id!r}: the id is wrong, or the job was deleted, "
        "or it ended more than job_ttl_s ago"
    )
