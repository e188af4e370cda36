"""The gateway's keys as Redis holds them: a record for each, with the key's hash and not the key.

The hash `records` has them by id. The stream `changes` has the latest that were made or revoked,
so that a gateway keeps its copy up to date with one small command, however many keys there are.
"""

import hashlib
import secrets
import time
from collections.abc import Iterator

import msgspec

from ..keys import Keys
from ..producer import Refusals, read_refusal
from ..redis.calls import Call, T, command, scan_all
from ..redis.connection import Connection
from ..redis.scripts import script

NAMESPACE = "/v1/keys"
"""A key belongs to no queue, so all lie where the keys of a queue with this name would."""
PREFIX = "jitney_"
"""Every stored key begins with it, so a scanner can find one that has leaked."""

_KEYS = Keys(NAMESPACE)
_RECORDS, _CHANGES = _KEYS.prefix + "records", _KEYS.prefix + "changes"
_ID_DIGITS = 16


class ApiKey(msgspec.Struct, frozen=True):
    """What is known of a tenant's key."""

    digest: str
    tenant: str
    queues: tuple[str, ...] | None = None
    """The only queues that it reaches, or None for all."""
    max_priority: str = "normal"
    created_at: int = 0

    @property
    def id(self) -> str:
        return self.digest[:_ID_DIGITS]


_decode = msgspec.json.Decoder(ApiKey).decode


def digest_of(key: str) -> str:
    """A key of ours has 256 random bits, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(key.encode()).hexdigest()


def new_key(tenant: str, queues: tuple[str, ...] | None, max_priority: str) -> tuple[str, ApiKey]:
    key = PREFIX + secrets.token_hex(32)
    return key, ApiKey(digest_of(key), tenant, queues, max_priority, int(time.time()))


def store(record: ApiKey) -> Call[Refusals]:
    return _write(record.id, msgspec.json.encode(record))


def revoke(record: ApiKey) -> Call[Refusals]:
    return _write(record.id, b"")


def _write(key_id: str, encoded: bytes) -> Call[Refusals]:
    return script("api_key/write", _KEYS, {"id": key_id}, [encoded], read_refusal)


class StoredKeys:
    """A copy of all the records. `update` blocks, and other threads may read meanwhile."""

    def __init__(self, url: str, retry_s: float) -> None:
        self._connection = Connection(url, NAMESPACE)
        self._retry_s = retry_s
        self.by_id: dict[str, ApiKey] = {}
        self._last_change: bytes | None = None

    def find(self, digest: str) -> ApiKey | None:
        record = self.by_id.get(digest[:_ID_DIGITS])
        return record if record and record.digest == digest else None

    def update(self) -> None:
        """Take in all that has changed before this call."""
        known = self._last_change
        changes = known and self._call(command("XRANGE", _CHANGES, known, "+"))
        if not (changes and changes[0][0] == known):  # The log has moved on, or Redis has lost it.
            self._read_all()
            return
        # Only the last change of each key is applied, so a revoked one is never back for a moment.
        for key_id, encoded in dict(fields for _, fields in changes[1:]).items():
            if encoded:
                self.by_id[key_id.decode()] = _decode(encoded)
            else:
                self.by_id.pop(key_id.decode(), None)
        self._last_change = changes[-1][0]

    def close(self) -> None:
        self._connection.close()

    def _read_all(self) -> None:
        latest = self._call(command("XREVRANGE", _CHANGES, "+", "-", "COUNT", 1))
        self.by_id = {record.id: record for record in self._scan()}
        self._last_change = latest[0][0] if latest else None

    def _scan(self) -> Iterator[ApiKey]:
        for page in scan_all(lambda at: self._call(command("HSCAN", _RECORDS, at, "COUNT", 1000))):
            yield from map(_decode, page[1::2])

    def _call(self, call: Call[T]) -> T:
        return self._connection.call(call, self._retry_s)
