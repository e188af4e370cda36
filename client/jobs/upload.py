"""Sending a job's rows to Redis."""

from collections.abc import Mapping
from contextlib import suppress

from ...base.errors import BrokerUnavailable, JitneyError, QueueFull, TaskRejected
from ...base.options import RULES, Options
from ...broker import jobs
from ...broker.jobs import UploadPage
from ...broker.redis.calls import MAX_BYTES
from ...config.settings import MAX_INPUT_BYTES
from ..core.encoding import check_options, encode_input, timed_id
from ..core.session import Session
from .control import Jobs

_PAGE_ROWS, _PAGE_BYTES = 512, 2**18
"""Each page costs a script to store."""
_PAGES_PER_ROUND_TRIP = 32
_OPTIONS = [name for name, rule in RULES.items() if rule.in_jobs]
_DEFAULTS = Options(priority="low")


class Upload:
    """One job on its way to Redis. Call `add` for each row, `send` when it says so, then `finish`.

    Only the last two talk to Redis. No row runs before `finish`, and an upload that is left
    unfinished is an incomplete job. One that Redis refuses is deleted.
    """

    def __init__(
        self, session: Session, options: Mapping[str, object], metadata: bytes = b""
    ) -> None:
        for name, value in options.items():
            if value is not None and name not in _OPTIONS:
                known = ", ".join(_OPTIONS)
                raise TaskRejected(f"{name} is not an option of a job; those are {known}")
        self.id = timed_id()
        self.rows = 0
        self._session = session
        self._calls = [
            jobs.create(session.keys, self.id, check_options(options, _DEFAULTS), metadata)
        ]
        self._page = UploadPage(0, [], [])
        self._page_bytes = self._unsent_bytes = 0

    def add(self, value: object, kept: bytes = b"") -> bool:
        """Add a row. `kept` comes back with its result. Returns whether it is time to `send`.

        A value that is a JitneyError makes a row that has failed, with its message and `code`.
        """
        if isinstance(value, JitneyError):
            return self._add_failure(value, kept)
        try:
            payload = encode_input(value)
        except TaskRejected as error:
            return self._add_failure(error, kept)
        if len(payload) > MAX_INPUT_BYTES:
            message = f"the input is {len(payload)} bytes, more than max_input_bytes can be"
            return self._add_failure(TaskRejected(message), kept)
        size = len(payload) + len(kept)
        if len(self._page.inputs) == _PAGE_ROWS or self._page_bytes + size > _PAGE_BYTES:
            self._end_page()
        self._page.inputs.append(payload)
        self._page.kept.append(kept)
        self.rows += 1
        self._page_bytes += size
        return self._is_due()

    async def send(self) -> None:
        """Send the pages that are full."""
        calls, self._calls, self._unsent_bytes = self._calls, [], 0
        try:
            await self._session.admit(calls)
        except TaskRejected as error:
            await self.discard()
            if isinstance(error, QueueFull):
                raise QueueFull(f"the job was refused: {error}", error.code) from None
            raise

    async def finish(self) -> str:
        """Send the rest, and start the job. Returns its id."""
        keys = self._session.keys
        self._end_page()
        self._calls.append(jobs.start(keys, self.id, self.rows))
        await self.send()
        return self.id

    async def discard(self) -> None:
        """Free what was sent. If Redis is down, that expires by itself."""
        with suppress(BrokerUnavailable):
            await Jobs(self._session).delete(self.id)

    def _add_failure(self, error: JitneyError, kept: bytes) -> bool:
        self._end_page()
        message = str(error).encode(errors="backslashreplace").decode()
        self._page = UploadPage(
            self.rows, [b""], [kept], (getattr(error, "code", "invalid_task"), message)
        )
        self.rows += 1
        self._page_bytes = len(kept) + len(message)
        self._end_page()
        return self._is_due()

    def _is_due(self) -> bool:
        """The first row makes the job, so that a wrong option is told before more is read."""
        is_full = self._unsent_bytes >= MAX_BYTES or len(self._calls) >= _PAGES_PER_ROUND_TRIP
        return is_full or self.rows == 1

    def _end_page(self) -> None:
        if self._page.inputs:
            self._calls.append(jobs.upload(self._session.keys, self.id, self._page))
            self._unsent_bytes += self._page_bytes
        self._page, self._page_bytes = UploadPage(self.rows, [], []), 0
