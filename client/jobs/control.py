"""Finding, cancelling and deleting a queue's jobs."""

import re
from collections.abc import Callable
from functools import partial

from ...base.errors import JitneyError, TaskNotFound
from ...broker import jobs
from ...broker.jobs import JobInfo, JobStatus
from ...broker.redis.calls import Call, pages
from ..core.session import Session

_ID = re.compile(r"[0-9a-z]{1,64}")


class Jobs:
    """The jobs of one queue. A `tenant` of None stands for all, and "" for jobs that have none."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._keys = session.keys

    async def info(self, job_id: str, patient: bool = False) -> JobInfo:
        """Raises TaskNotFound."""
        check_id(self._keys.queue, job_id)
        (info,) = await self._session.call(jobs.describe(self._keys, [job_id]), patient)
        if info is None:
            raise not_found(self._keys.queue, job_id)
        return info

    async def complete_info(self, job_id: str) -> JobInfo:
        """Also raises if the job is incomplete."""
        info = await self.info(job_id)
        check_complete(info.status)
        return info

    async def ids(self, tenant: str | None = None) -> list[str]:
        """Oldest first, since an id begins with the time. Some may just have expired."""
        return await ids_of(self._session, partial(jobs.scan, self._keys), tenant)

    async def oldest_first(self, tenant: str | None = None) -> list[JobInfo]:
        found: list[JobInfo] = []
        for page in pages(await self.ids(tenant), len):
            found += filter(None, await self._session.call(jobs.describe(self._keys, page)))
        return found

    async def stored_bytes(self, tenant: str) -> int:
        """What the tenant's jobs count against `max_tenant_job_bytes`."""
        return await self._session.call(jobs.stored_bytes(self._keys, tenant))

    async def annotate(
        self, job_id: str, old: bytes, new: bytes, drop_results: bool = False
    ) -> bool:
        """Replace a job's metadata if it is still `old`. Returns whether it is now `new`."""
        return await self._session.call(jobs.annotate(self._keys, job_id, old, new, drop_results))

    async def cancel(self, job_id: str) -> JobInfo:
        await self.info(job_id)
        await self._stop(job_id)
        return await self.info(job_id)

    async def cancel_all(self, tenant: str | None = None) -> int:
        """Returns how many rows were cancelled."""
        unended = [one for one in await self.oldest_first(tenant) if not one.ended_at]
        return sum([await self._stop(one.status["id"]) for one in unended])

    async def delete(self, job_id: str) -> None:
        if _ID.fullmatch(job_id):
            await self._stop(job_id, delete=True)

    async def _stop(self, job_id: str, delete: bool = False) -> int:
        """Its rows leave the queue before this returns, whether or not any worker is there."""
        cancel = jobs.cancel(self._keys, job_id, delete)
        count, has_more = await self._session.call(cancel)
        while has_more:
            has_more = (await self._session.call(cancel)).has_more
        if count:
            await self._session.stages.deliver_if_unserved()
        return count


async def ids_of(
    session: Session,
    scan: Callable[[bytes], Call[tuple[bytes, dict[str, str]]]],
    tenant: str | None,
) -> list[str]:
    """The sorted ids that a scan of an index finds for one tenant, or for all."""
    cursor, found = None, set[str]()
    while cursor != b"0":
        cursor, page = await session.call(scan(cursor or b"0"))
        found.update(name for name, own in page.items() if tenant in (None, own))
    return sorted(found)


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
