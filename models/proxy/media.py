"""Keeps a request from making the server fetch a URL or open a file.

Servers differ in where they take media, so it goes by the names of fields, at any depth.
"""

import base64
import posixpath
import re
from contextlib import suppress
from typing import Any

_URL = re.compile(r"(.*_)?ur[il]s?")
_MEDIA = re.compile(r"(input_)?(image|audio|video|file)s?(_data|_path)?")
"""These hold base64 for one server, and a URL or a path for another."""
_INSIDE_MEDIA = ("data", "path", "source")
_BASE64 = re.compile(r"[A-Za-z0-9+/=_\r\n-]*")
_MAX_PATH = 4096
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|ID3|OggS|fLaC|%PDF|\x1aE\xdf\xa3|....ftyp", re.DOTALL
)
"""How the usual files of images, sound and video begin, and PDFs."""
_STORED = re.compile(r"file_ids?|uuid")
"""These name what the server has stored or cached, which may be another caller's."""
_NEVER_FETCHED = {
    *("tools", "functions", "tool_calls", "function_call", "annotations", "metadata"),
    *("response_format", "json_schema", "guided_json", "structured_outputs", "schema"),
}
"""A user's own names are found under these, such as a tool's parameter `url`."""


def refuse_media_urls(value: Any, field: str = "") -> None:
    """`field` is the lower-case name under which the value stands."""
    if isinstance(value, dict):
        for key, inner in value.items():
            name = str(key).casefold()
            if name in _INSIDE_MEDIA and _MEDIA.fullmatch(field):
                name = field
            # These are the arguments of a call in Anthropic's API.
            is_call = (field, name, value.get("type")) == ("content", "input", "tool_use")
            if name not in _NEVER_FETCHED and not is_call:
                refuse_media_urls(inner, name)
    elif isinstance(value, list):
        for inner in value:
            if isinstance(inner, dict | list | str):
                refuse_media_urls(inner, field)
    elif isinstance(value, str) and _STORED.fullmatch(field):
        raise ValueError(
            f"{field} names something that the server has stored, which may not be the caller's; "
            "send the data itself. The queue's option allow_media_urls=true permits it"
        )
    elif isinstance(value, str) and not value.startswith("data:") and _is_address(value, field):
        raise ValueError(
            f"{field!r:.50} must hold a data: URL, since the server would fetch any other; "
            "the queue's option allow_media_urls=true permits that"
        )


def _is_address(text: str, field: str) -> bool:
    return bool(_URL.fullmatch(field) or (_MEDIA.fullmatch(field) and not _is_base64_file(text)))


def _is_base64_file(text: str) -> bool:
    """A path with no dot is base64 too. So a text must begin as a file does, or be too long."""
    if not _BASE64.fullmatch(text):
        return False
    with suppress(ValueError):
        if not text or _SIGNATURE.match(base64.b64decode(text[:16])):
            return True
    return len(posixpath.normpath(text)) > _MAX_PATH
