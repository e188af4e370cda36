"""A program for proxy's `command`: python tiny_server.py PORT [WORD ...].

It notes its start in the journal `servers`, and answers every prompt with its words and its pid.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

port, words = int(sys.argv[1]), sys.argv[2:]


def note(journal, value):
    with open(journal, "a") as file:
        file.write(json.dumps(value) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_loading = self.path == "/health" and Path("loading").exists()
        if is_loading:
            note("probes", self.path)
        self.answer(503 if is_loading else 200, {})

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("prompt")
        note("calls", [prompt])
        if prompt == "die":
            os._exit(9)
        while Path(f"stuck-{os.getpid()}").exists():
            time.sleep(0.01)
        while str(prompt).startswith("gate:") and not Path(prompt.replace(":", "-")).exists():
            time.sleep(0.01)
        text = json.dumps({"words": words, "pid": os.getpid(), "prompt": prompt})
        self.answer(200, {"choices": [{"text": text, "finish_reason": "stop"}]})

    def answer(self, status, body):
        said = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(said)))
        self.end_headers()
        self.wfile.write(said)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """A caller that has gone is no news."""


if Path("broken").exists():
    sys.exit("no such model")
if "everywhere" in words:  # It never listens there, even if it may.
    everywhere = socket.socket()
    everywhere.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        everywhere.bind(("0.0.0.0", port))
    except OSError:
        sys.exit(98)
    sys.exit(0)
if "stubborn" in words:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"])  # As vLLM has its engine in another process.
gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
note("servers", {"pids": [os.getpid(), child.pid], "gpus": gpus})
print("a line of the server's", flush=True)
Server(("127.0.0.1", port), Handler).serve_forever()
