"""Reading what tenants have used of a queue. lua/lib/usage/usage.lua describes its storage."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from .. import producer
from ..redis.calls import Call, command, scan_all
from .session import AdminSession

MAX_TENANTS = 10_000
"""In one day's totals. Further ones that have no budget are summed together."""

_FIRST_DAY = date(1970, 1, 1)
_OTHERS = b"*"
_DAYS_AT_ONCE = 32


class Usage(NamedTuple):
    """What one tenant has used of one queue in some time."""

    tasks: int = 0
    """Those that have ended with an output or an error. `failed` and `cached` are among them."""
    failed: int = 0
    cached: int = 0
    device_us: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(self, other, strict=True)))


Day = dict[bytes | None, Usage]
"""By tenant. None stands for all those that were summed together."""


class UsageReader(AdminSession):
    """One queue's totals. It reads in pages, so that Redis serves others in between."""

    def exists(self) -> bool:
        return bool(self._ask(command("EXISTS", self._keys.state, self._keys.inbox))[0])

    def days(
        self, since: date | None = None, until: date | None = None, tenant: bytes | None = None
    ) -> Iterator[tuple[date, Day]]:
        """Each day that has any usage, both ends included. The default is this month so far.

        With a `tenant`, a day has only its record, or else the sum of which it may be a part.
        """
        first_used = command("HGET", self._keys.state, "first_usage_day")
        # The first call refuses another layout.
        _, first, (now_s, _) = self._ask(producer.limits(self._keys), first_used, command("TIME"))
        today = datetime.fromtimestamp(int(now_s), UTC).date()
        until = min(until or today, today)
        since = since or until.replace(day=1)
        numbers = range(max(_number(since), int(first or _number(today))), _number(until) + 1)
        for at in range(0, len(numbers), _DAYS_AT_ONCE):
            some = numbers[at : at + _DAYS_AT_ONCE]
            exist = self._ask(*(command("EXISTS", self._keys.usage(one)) for one in some))
            for number in (one for one, exists in zip(some, exist, strict=True) if exists):
                # A record that has only been opened for a budget's sake is all zeros.
                day = {name: one for name, one in self._records(number, tenant) if any(one)}
                if day:
                    yield _FIRST_DAY + timedelta(number), day

    def _records(self, number: int, tenant: bytes | None) -> Iterator[tuple[bytes | None, Usage]]:
        key = self._keys.usage(number)
        if tenant is not None:
            ((own, others),) = self._ask(command("HMGET", key, b" " + tenant, _OTHERS))
            if own or others:
                yield tenant if own else None, _decode(own or others)
            return
        for page in scan_all(lambda at: self._ask(command("HSCAN", key, at, "COUNT", 1000))[0]):
            for field, record in zip(page[::2], page[1::2], strict=True):
                yield None if field == _OTHERS else field[1:], _decode(record)

    def _ask(self, *calls: Call[Any]) -> list[Any]:
        return self._connection.pipeline(calls, self._retry_s)


def _number(day: date) -> int:
    return (day - _FIRST_DAY).days


def _decode(record: bytes) -> Usage:
    return Usage(*map(int, msgspec.msgpack.decode(record)[: len(Usage._fields)]))
