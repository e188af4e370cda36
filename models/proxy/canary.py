"""Finds out whether a server refuses one request or all, by sending it a trivial one.

Without that, a bad input that no sound one follows would hold its queue for ever, and one tenant's
bad inputs could pass for an outage.
"""

import asyncio
import re

from msgspec.structs import replace

from ...base.engine import EngineTask, Failing
from ...base.records import LONG_WAIT_S, Failure, RefusalKind
from ..remote.refusals import refused
from .requests import Request
from .server import Server

_MAX_REPEATS, _MAX_LIMITED = 3, 12
"""The refusals in a row that lead to a canary. A rate limit first gets a minute to renew itself."""
_ACCOUNT = re.compile(r"api[ _-]?key|credit balance", re.IGNORECASE)
"""Some APIs answer 400 to a bad key or an empty account, and say so in these words."""
_REPLACED = "something else answers in the server's place"


class Canary:
    """Follows the refusals since the last success, and sends a canary when they leave a doubt."""

    def __init__(self, server: Server, timeout_s: float) -> None:
        self._server = server
        self._timeout_s = timeout_s
        self._refusals = 0
        self._first_input: int | None = None
        self._working_paths: set[str] = set()
        self._in_flight: dict[Request, asyncio.Task[Failure | None]] = {}

    def succeeded(self, request: Request) -> None:
        self._refusals, self._first_input = 0, None
        self._working_paths.add(request.path)

    async def check(self, failure: Failure, request: Request, task: EngineTask) -> Failure:
        """The failure, with what a canary has shown about it if one was needed."""
        if failure.refusal:
            if not self._is_in_doubt(failure.refusal.kind, failure.delay_s or 0, task):
                return failure
            answer = await self._send(request.canary())
            # A canary that gets a 400 does not suit this server, and shows nothing.
            passed = True if answer is None else False if answer.refusal else None
            return replace(failure, refusal=replace(failure.refusal, canary_passed=passed))
        if disguised := await self._as_fault_of_server(failure, request):
            answer = await self._send(request.canary())
            if answer and (answer.refusal or may_be_of_server(answer)):
                return disguised
        return failure

    async def refuses_salt(self, request: Request) -> bool:
        """A tenant's own request cannot show that, since the server may quote what it holds."""
        answer = await self._send(request.canary()._replace(salt="0" * 64).salted())
        return answer is not None and names_salt(answer)

    def _is_in_doubt(self, kind: RefusalKind, retry_after_s: float, task: EngineTask) -> bool:
        self._refusals += 1
        self._first_input = self._first_input or hash(task.input)
        is_another = hash(task.input) != self._first_input
        if kind == "cut_off":
            return False
        if kind == "failed":  # A lone one spends its attempts, as with any handler.
            return is_another
        if kind == "denied" or retry_after_s > LONG_WAIT_S or (is_another and retry_after_s > 1):
            return True
        if kind == "limited":
            return self._refusals >= _MAX_LIMITED
        return is_another or self._refusals >= _MAX_REPEATS

    async def _as_fault_of_server(self, failure: Failure, request: Request) -> Failure | None:
        """What a final failure is instead, if every request gets it."""
        if _blames_account(failure):
            return refused("denied", "the server answered 400, and blames the key or the account")
        if not _is_foreign(failure):
            return None
        if request.path in self._working_paths:
            return refused("unavailable", _REPLACED)
        # Otherwise the server may only lack this path, which is the task's fault.
        if not self._working_paths and await self._server.is_replaced(self._timeout_s):
            return refused("unavailable", f"{_REPLACED}; is url its base URL?")
        return None

    async def _send(self, canary: Request) -> Failure | None:
        """None if it succeeds. Requests that are refused together share one."""
        if canary not in self._in_flight:
            self._in_flight[canary] = asyncio.create_task(self._post(canary))
        return await asyncio.shield(self._in_flight[canary])

    async def _post(self, canary: Request) -> Failure | None:
        try:
            async with asyncio.timeout(self._timeout_s):
                async for _ in self._server.post(canary):
                    pass
        except TimeoutError:
            return refused("failed", "timed out")
        except Failing as error:
            return error.failure
        finally:
            del self._in_flight[canary]
        return None


def may_be_of_server(failure: Failure) -> bool:
    """Whether a final failure is of a kind that a server in trouble gives to every request."""
    return _blames_account(failure) or _is_foreign(failure)


def _blames_account(failure: Failure) -> bool:
    return failure.code == "http_400" and bool(_ACCOUNT.search(failure.error))


def _is_foreign(failure: Failure) -> bool:
    """Whether the answer is none that such a server gives, as an ingress's own page is not."""
    is_page = failure.code == "http_404" and not failure.error.lstrip().startswith("{")
    return is_page or failure.code == "bad_answer"


def names_salt(failure: Failure) -> bool:
    return failure.code in ("http_400", "http_422") and "cache_salt" in failure.error
