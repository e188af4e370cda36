"""Running a job's failed rows again."""

from contextlib import ExitStack, closing

from ...base.errors import JitneyError, ModelVersionChanged
from ...broker import jobs
from ...broker.admin.dead_letters import Selection
from ...broker.admin.queue_admin import QueueAdmin
from ...broker.jobs import JobInfo
from ..core.session import Session
from ..drivers import block
from .control import Jobs

_NOT_DONE = {
    "running": "is still running; retry it when it is done",
    "cancelled": "was cancelled or stopped, and has freed its inputs; submit it again",
}


async def retry(session: Session, job_id: str) -> int:
    """Returns how many rows will run. Their dead letters are deleted, at every stage."""

    def work() -> int:  # The calls on dead letters block.
        with closing(Session(session.keys.queue, session.settings)) as blocking:
            return _retry(blocking, job_id)

    session.reader.check_open()
    return await session.driver.run_blocking(work)


def _retry(session: Session, job_id: str) -> int:
    info = _retriable(session, job_id)
    if not info.status["failed"]:
        return 0
    with ExitStack() as stack:
        admins = {
            queue: stack.enter_context(closing(QueueAdmin(session.settings, queue)))
            for queue in (session.keys.queue, *info.options.then)
        }
        _check_version(info, admins[[session.keys.queue, *info.options.then][-1]])
        letters = {admin: _serials_of_letters(info, admin) for admin in admins.values()}
        count = block(session.call(jobs.retry(session.keys, job_id)))
        if count is None:  # Another caller has retried or deleted it meanwhile.
            _retriable(session, job_id)
        for admin, serials in letters.items() if count else ():
            admin.dead.delete(serials)
    return count or 0


def _retriable(session: Session, job_id: str) -> JobInfo:
    info = block(Jobs(session).complete_info(job_id))
    if info.metadata.startswith(b"{"):  # The gateway's notes. Its result files must not change.
        raise JitneyError(f"the job {job_id!r} is a batch; send its failed requests as a new one")
    if why := _NOT_DONE.get(info.status["state"]):
        raise JitneyError(f"the job {job_id!r} {why}")
    return info


def _check_version(info: JobInfo, last_stage: QueueAdmin) -> None:
    """Redis checks each result. This spares a run in which every row would fail that check."""
    figures, held = last_stage.figures(), info.status.get("model_version")
    served = figures.model_versions
    if held and served and held not in served and figures.limits.refuses_mixed_versions:
        raise ModelVersionChanged(
            f"the job's outputs are of the model version {held}, but {min(served)} is served, and "
            "mixed_versions is refuse; serve the old version, or submit the job again"
        )


def _serials_of_letters(info: JobInfo, admin: QueueAdmin) -> list[int]:
    """At every stage, the id of a row begins with that of its job."""
    heads = admin.dead.heads(Selection(tenant=info.tenant, since=info.created_at))
    return [head.serial for head in heads if head.id.startswith(f"{info.status['id']}-")]
