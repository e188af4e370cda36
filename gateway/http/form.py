"""Reads a multipart form whose one file is passed on as it arrives, and never held whole."""

from collections.abc import Iterator
from contextlib import contextmanager

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from .. import limits
from ..errors import ApiError, shorten

_MAX_FILENAME_CHARACTERS = 512


class FileForm:
    """Takes a body in pieces. The caller empties `unsent`, which gathers the part named `file`."""

    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            message = "send the file as multipart/form-data, in the part `file`"
            raise ApiError(415, "not_a_form", message)
        self.unsent = bytearray()
        self.filename: str | None = None
        self._fields = dict[str, bytearray]()
        self._header = bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._part = bytearray()
        """Where the present part's bytes go."""
        self._file_bytes = self._all_bytes = 0
        self._has_ended = False
        with _parsing():
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._add_to_header,
                    "on_header_value": self._add_to_header,
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._add_to_part,
                    "on_end": self._end,
                },
            )

    def write(self, chunk: bytes) -> None:
        with _parsing():
            self._parser.write(chunk)
        self._all_bytes += len(chunk)
        if self._file_bytes > limits.MAX_FILE_BYTES:
            raise file_too_large()
        if self._all_bytes - self._file_bytes > limits.SMALL_BODY_BYTES:
            raise _invalid(f"it has over {limits.SMALL_BODY_BYTES} bytes besides the part `file`")

    def fields(self) -> dict[str, str]:
        """The other parts, once the whole body is written."""
        if not self._has_ended:
            raise _invalid("it ends before its last boundary")
        if not self._file_bytes:
            raise _invalid("its part `file` is missing or empty")
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        if self._header.lower().startswith(b"content-disposition"):
            self._disposition = parse_options_header(bytes(self._header))[1]
        self._header.clear()

    def _begin_part(self) -> None:
        given, self._disposition = self._disposition, {}
        name = given.get(b"name", b"").decode(errors="replace")
        if name != "file":
            if name in self._fields:
                raise _invalid(f"it has the field {shorten(name)} twice")
            self._part = self._fields[name] = bytearray()
            return
        if self.filename is not None:
            raise _invalid("it has two files; upload each by itself")
        filename = given.get(b"filename", b"upload").decode(errors="replace")
        if len(filename) > _MAX_FILENAME_CHARACTERS:
            raise _invalid(f"its filename is over {_MAX_FILENAME_CHARACTERS} characters long")
        self._part, self.filename = self.unsent, filename

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        self._part += data[start:end]
        self._file_bytes += (end - start) * (self._part is self.unsent)

    def _end(self) -> None:
        self._has_ended = True


def file_too_large() -> ApiError:
    message = f"the file is over the limit of {limits.MAX_FILE_BYTES} bytes; split it"
    return ApiError(413, "file_too_large", message)


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise _invalid(str(error)) from None


def _invalid(reason: str) -> ApiError:
    return ApiError(400, "invalid_request", f"the form cannot be used: {reason}")
