"""A real S3-compatible server on loopback, which keeps each bucket as a folder."""

import os
import socket
import subprocess
from contextlib import contextmanager

from .servers import free_port
from .waiting import until


@contextmanager
def s3_server(folder):
    """Yields the variables with which a client finds it, and asks no other host for anything."""
    port = free_port()
    command = ["rclone", "serve", "s3", str(folder), f"--addr=127.0.0.1:{port}", "--quiet"]
    # Tests put files straight into the folder, so the server must not remember its listings.
    command += ["--auth-key=key,secret", "--dir-cache-time=0s", "--config="]
    with subprocess.Popen(command) as server:
        try:
            until(lambda: listens(port), what="the S3 server")
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "key",
                "AWS_SECRET_ACCESS_KEY": "secret",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.kill()


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
