"""Uploaded files. Redis holds them, a page at a time, so that any gateway can read them."""

import io
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from ...base.errors import BrokerUnavailable
from ...broker.gateway import stored_files
from ...client.core.encoding import timed_id
from ...client.core.session import Session
from ...client.drivers import block
from ...client.jobs.control import ids_of
from ...config import GatewaySettings
from .. import limits
from ..auth.callers import Caller
from .shapes import Expiry, FileObject, not_found

_ID = re.compile("file-[0-9a-z]{1,64}")


class StoredFile(msgspec.Struct):
    """What Redis has of a file besides its pages."""

    shown: FileObject
    tenant: str
    pages: int


class StoredFiles:
    """All tenants' files. Every call blocks."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._session = Session(stored_files.NAMESPACE, settings)
        self._settings = settings

    def begin(self, caller: Caller) -> "FileUpload":
        return FileUpload(self._session, self._settings, caller.tenant or "")

    def find(self, file_id: str, caller: Caller) -> StoredFile | None:
        read = stored_files.read(file_id, stored_files.HEAD)
        head = block(self._session.call(read)) if _ID.fullmatch(file_id) else None
        file = msgspec.json.decode(head, type=StoredFile) if head else None
        return file if file and caller.tenant in (None, file.tenant) else None

    def ids(self, caller: Caller) -> list[str]:
        """Some may have expired, or not be whole yet."""
        return block(ids_of(self._session, stored_files.scan, caller.tenant))

    def pages(self, file: StoredFile) -> Iterator[bytes]:
        for number in range(file.pages):
            page = block(self._session.call(stored_files.read(file.shown.id, number)))
            if page is None:
                raise not_found("file", file.shown.id)
            yield page

    def open(self, file: StoredFile) -> io.BufferedReader:
        return io.BufferedReader(_PageReader(self.pages(file)))

    def delete(self, file: StoredFile) -> None:
        block(self._session.call(stored_files.delete(file.shown.id, file.tenant)))

    def close(self) -> None:
        self._session.close()


class FileUpload:
    """A file on its way to Redis. Until `finish`, nobody can find it, and it expires soon."""

    def __init__(self, session: Session, settings: GatewaySettings, tenant: str) -> None:
        self.size = 0
        self._session, self._settings, self._tenant = session, settings, tenant
        self._id = f"file-{timed_id()}"
        self._pages = 0

    def add_page(self, page: bytes) -> None:
        self._write(self._pages, page, 2 * limits.UPLOAD_PAUSE_S)
        self._pages, self.size = self._pages + 1, self.size + len(page)

    def finish(self, filename: str, expiry: Expiry | None) -> FileObject:
        now, ttl_s = time.time(), self._settings.job_ttl_s
        if expiry:
            expiry.check("expires_after", ttl_s)
            ttl_s = expiry.seconds
        shown = FileObject(self._id, self.size, int(now), int(now + ttl_s), filename, "batch")
        head = msgspec.json.encode(StoredFile(shown, self._tenant, self._pages))
        self._write(stored_files.HEAD, head, ttl_s)
        return shown

    def discard(self) -> None:
        with suppress(BrokerUnavailable):
            block(self._session.call(stored_files.delete(self._id, self._tenant)))

    def _write(self, field: int | str, data: bytes, ttl_s: float) -> None:
        most = self._settings.max_tenant_file_bytes
        call = stored_files.write(self._id, self._tenant, self._pages, field, data, ttl_s, most)
        block(self._session.admit([call]))


class _PageReader(io.RawIOBase):
    """Pages as one stream of bytes."""

    def __init__(self, pages: Iterator[bytes]) -> None:
        self._pages, self._page = pages, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._page.readinto(buffer)):
            self._page = io.BytesIO(next(self._pages, b""))
        return count or self._page.readinto(buffer)
