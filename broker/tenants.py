"""What the tenants' records tell an operator.

lua/lib/scheduling/accounts.lua keeps the accounts that are part of those records.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

HALF_LIFE_MS = 30_000
"""What an account has counted halves in so long."""
FAILING_FROM = 1.5
"""A tenant with so many strikes is batched apart."""


class Tenant(NamedTuple):
    """One tenant's admitted tasks that have not started, and its part in the recent past."""

    waiting: int
    device_share: float
    failure_share: float
    batched_apart: bool


class _Account(msgspec.Struct, frozen=True):
    at: float = 0
    seconds: float = 0
    failures: float = 0
    strikes: float = 0


class _Record(msgspec.Struct):
    unstarted: int = 0
    account: _Account = _Account()


def read_tenants(stored: Mapping[bytes, bytes], now_ms: float) -> dict[bytes, Tenant]:
    records = {name: msgspec.msgpack.decode(one, type=_Record) for name, one in stored.items()}
    accounts = {name: _faded(record.account, now_ms) for name, record in records.items()}
    seconds = sum(account.seconds for account in accounts.values()) or 1
    failures = sum(account.failures for account in accounts.values()) or 1
    return {
        name: Tenant(
            records[name].unstarted,
            account.seconds / seconds,
            account.failures / failures,
            account.strikes >= FAILING_FROM,
        )
        for name, account in accounts.items()
    }


def _faded(account: _Account, now_ms: float) -> _Account:
    left = 0.5 ** (max(0, now_ms - account.at) / HALF_LIFE_MS)
    return _Account(now_ms, left * account.seconds, left * account.failures, left * account.strikes)
