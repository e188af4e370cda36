"""How a gateway shows that it is still creating a batch, so that others can tell if it has died."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

import msgspec

from ...client.jobs.control import Jobs
from .. import limits
from ..errors import RETRY_LATER, ApiError
from .batch import Notes

_RENEWALS_PER_LEASE = 6


class Lease:
    """Keeps `alive_at` fresh in the notes of a batch that is being created.

    Once that time is older than `UPLOAD_PAUSE_S`, any gateway that looks at the batch fails it.
    """

    def __init__(self, jobs: Jobs, notes: Notes) -> None:
        self._jobs, self._notes = jobs, notes
        self._alive_at = notes.alive_at = time.time()
        self.metadata = msgspec.json.encode(notes)
        """The notes as the job has them."""

    async def hold(self, job_id: str, work: Coroutine[Any, Any, None]) -> None:
        """Do the work, and then store the notes with any changes that it has made to them."""
        working = asyncio.create_task(work)
        try:
            is_done = False
            while not is_done:
                await asyncio.wait([working], timeout=limits.UPLOAD_PAUSE_S / _RENEWALS_PER_LEASE)
                is_done = working.done()
                await self._renew(job_id)
            working.result()
        finally:
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)

    async def _renew(self, job_id: str) -> None:
        """A job that was cancelled or deleted cannot be renewed, and its upload reports that."""
        now = self._notes.alive_at = time.time()
        renewed = msgspec.json.encode(self._notes)
        if await self._jobs.annotate(job_id, self.metadata, renewed):
            self.metadata, self._alive_at = renewed, now
        elif time.time() > self._alive_at + limits.UPLOAD_PAUSE_S:
            message = (
                f"the gateway stalled for over {limits.UPLOAD_PAUSE_S:g} s while it read the file, "
                "so the batch has failed; create it again"
            )
            raise ApiError(503, "busy", message, headers=RETRY_LATER)
