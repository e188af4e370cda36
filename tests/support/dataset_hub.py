"""A stand-in for the Hugging Face Hub, with the routes that `hf://` reads one dataset through."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@contextmanager
def dataset_hub(folder):
    """Serves the folder as me/reviews. Yields the variables with which a client finds it."""

    def described(path):
        kind = "directory" if path.is_dir() else "file"
        name = str(path.relative_to(folder))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": "0" * 40}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            route, _, name = unquote(url.path).partition("/main")
            path = folder / name.strip("/")
            if "/me/reviews" not in route:
                return self.answer(b"", 404, ("X-Error-Code", "RepoNotFound"))
            if not path.exists():
                return self.answer(b"", 404, ("X-Error-Code", "EntryNotFound"))
            if route.endswith("/resolve") and "Range" not in self.headers:
                return self.answer(path.read_bytes())
            if route.endswith("/resolve"):
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                return self.answer(path.read_bytes()[first : last + 1], 206)
            if route.endswith("/tree"):
                paths = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
                return self.answer(json.dumps([*map(described, paths)]).encode())
            return self.answer(b'{"id": "me/reviews"}')

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            paths = [folder / name for name in form["paths"]]
            self.answer(json.dumps([described(path) for path in paths if path.exists()]).encode())

        def answer(self, body, status=200, *headers):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()
