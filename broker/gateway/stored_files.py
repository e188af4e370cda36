"""The calls on uploaded files. lua/lib/jobs/files.lua describes how they are stored."""

from typing import Any

from ..jobs import scan_index
from ..keys import Keys
from ..producer import Refusals, read_refusal
from ..redis.calls import Call, command
from ..redis.scripts import script

NAMESPACE = "/v1/files"
"""A file belongs to no queue, so all lie where the keys of a queue with this name would."""
HEAD = "head"
_KEYS = Keys(NAMESPACE)


def write(
    file_id: str,
    tenant: str,
    pages: int,
    field: int | str,
    data: bytes,
    ttl_s: float,
    max_bytes: int,
) -> Call[Refusals]:
    """Add a page under its number, or the HEAD, to a file that has so many `pages`."""
    args = {"id": file_id, "tenant": tenant, "pages": pages, "field": str(field)}
    args |= {"ttl_ms": round(ttl_s * 1000), "max_bytes": max_bytes}
    return script("file/write", _KEYS, args, [data], read_refusal)


def read(file_id: str, field: int | str) -> Call[bytes | None]:
    return command("HGET", f"{_KEYS.prefix}file:{file_id}", field)


def scan(cursor: bytes) -> Call[tuple[bytes, dict[str, str]]]:
    return scan_index(f"{_KEYS.prefix}files", cursor)


def delete(file_id: str, tenant: str) -> Call[Any]:
    return script("file/delete", _KEYS, {"id": file_id, "tenant": tenant})
