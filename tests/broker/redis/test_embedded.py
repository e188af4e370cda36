"""The Redis that --embedded-redis starts: its bound, and who can read it."""

import stat
import subprocess
from contextlib import closing

import psutil
import pytest
import redis

from jitney.base.errors import StartError
from jitney.base.host.memory import usable_memory
from jitney.broker.redis.connection import Connection
from jitney.broker.redis.embedded import embedded_redis
from jitney.broker.redis.server_check import check_server
from support.servers import free_port


@pytest.fixture
def url():
    return f"redis://127.0.0.1:{free_port()}/0"


@pytest.fixture
def socket_path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "r"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_it_may_use_half_of_the_memory(url, tmp_path):
    with embedded_redis(url, tmp_path), redis.Redis.from_url(url) as client:
        maxmemory = client.info("memory")["maxmemory"]
    assert 0 < maxmemory == usable_memory() // 2 <= psutil.virtual_memory().total // 2


def test_a_worker_finds_nothing_to_warn_of_in_it(url, tmp_path):
    with embedded_redis(url, tmp_path), closing(Connection(url)) as connection:
        assert check_server(connection, allow_volatile=False) == {}


def test_a_data_folder_that_others_could_read_is_closed_to_them(url, tmp_path):
    tmp_path.chmod(0o755)
    with embedded_redis(url, tmp_path):
        files = list(tmp_path.glob("appendonlydir/*"))
    assert (mode_of(tmp_path), set(map(mode_of, files))) == (0o700, {0o600})


def test_git_ignores_its_data(url, tmp_path):
    subprocess.run(["git", "init", "--quiet"], check=True)
    with embedded_redis(url, tmp_path / "data/redis"):
        assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


def test_on_a_unix_socket_only_its_owner_can_connect(socket_path, tmp_path):
    url = f"unix://{socket_path}"
    with embedded_redis(url, tmp_path), redis.Redis.from_url(url) as client:
        assert (mode_of(socket_path), client.info("server")["tcp_port"]) == (0o600, 0)


def test_it_does_not_take_over_the_socket_of_another_server(socket_path, tmp_path):
    url = f"unix://{socket_path}"
    with (
        embedded_redis(url, tmp_path / "first"),
        pytest.raises(StartError, match="is in use"),
        embedded_redis(url, tmp_path / "second"),
    ):
        pass


def test_it_does_not_replace_a_file_with_its_socket(socket_path, tmp_path):
    socket_path.write_text("mine")
    with (
        pytest.raises(StartError, match="not a socket"),
        embedded_redis(f"unix://{socket_path}", tmp_path),
    ):
        pass
    assert socket_path.read_text() == "mine"
