"""A stand-in for the Hugging Face Hub on loopback. It serves one model, and counts its requests."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub:
    def __init__(self, repository):
        self.repository = repository
        self.revisions = {}
        self.latest = ""
        self.requests = []
        self.status = None
        """If it is set, every request gets this status."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Request)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def publish(self, folder):
        """Make the folder's files the latest revision."""
        self.latest = f"{len(self.revisions) + 1:040x}"
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.revisions[self.latest] = {str(f.relative_to(folder)): f.read_bytes() for f in files}

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path):
        """The status, the headers and the body."""
        self.requests.append(path)
        if self.status:
            return self.status, {}, b""
        route = rf"/(?:api/models/)?{self.repository}(?:/(resolve|revision|tree)/(\w+)/?(.*))?"
        if not (found := re.fullmatch(route, path.partition("?")[0])):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = found.groups()
        revision = self.latest if revision in (None, "main") else revision
        if not (files := self.revisions.get(revision)):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": revision}
        if kind == "resolve" and name in files:
            return 200, headers | {"ETag": f'"{_digest(files[name])}"'}, files[name]
        if name:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        listed = [
            {"type": "file", "path": file, "rfilename": file, "size": len(data)}
            | {"oid": _digest(data)}
            for file, data in files.items()
        ]
        described = {"id": self.repository, "sha": revision, "siblings": listed}
        return 200, headers, json.dumps(listed if kind == "tree" else described).encode()


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = self.server.hub.answer(self.path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha256(data).hexdigest()
