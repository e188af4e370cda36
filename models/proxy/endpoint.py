"""Where the server is, and its key. No message from here quotes either, since both are secrets."""

import json

from yarl import URL

from ...base.errors import StartError
from ..remote.connections import read_secret, read_url

_HIDDEN = b"[key]"
_SHORTEST_REAL_KEY = 16
"""A shorter one, such as "ollama" or "anything", may be a word of a model's own text."""


class Endpoint:
    """The operator's base URL and key. A task has no say in either."""

    def __init__(self, url: object, api_key_env: object) -> None:
        self._base = _read_url(url)
        option = "proxy's option api_key_env"
        self._key = key = "" if api_key_env is None else read_secret(api_key_env, option, "key")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.anthropic_headers = {"anthropic-version": "2023-06-01"} | (
            {"x-api-key": key} if key else {}
        )
        in_json = json.dumps(key)[1:-1]
        spellings = (in_json.replace("/", "\\/"), in_json, key) if key else ()
        self._spellings = [spelling.encode() for spelling in dict.fromkeys(spellings)]

    def url(self, path: str) -> URL:
        return self._base.with_path(self._base.path.rstrip("/") + path, keep_query=True)

    def hide_key(self, said: bytes, is_error: bool) -> bytes:
        """A server may quote the key back, most often when it refuses it."""
        if is_error or len(self._key) >= _SHORTEST_REAL_KEY:
            for spelling in self._spellings:
                said = said.replace(spelling, _HIDDEN)
        return said


def _read_url(text: object) -> URL:
    needed = (
        "proxy needs the server's base URL, as in --option url=http://127.0.0.1:8080/v1, "
        "or the option command, which starts a server"
    )
    url = read_url(text, needed)
    if url.user or url.password:
        raise StartError("proxy's url may not hold a password; use the option api_key_env")
    if url.path.rstrip("/").endswith(("/completions", "/embeddings", "/responses", "/messages")):
        raise StartError("proxy's url names one route; give the base URL, which often ends in /v1")
    return url
