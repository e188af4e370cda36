"""The Redis behind `map --handler`, `demo` and `testing.serve`."""

import os
import stat
import tempfile
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from jitney import testing


@pytest.mark.parametrize("name", ["a%41?#", "long" * 30], ids=["odd", "too long for a socket"])
def test_only_its_owner_can_reach_it_whatever_the_temporary_folder(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("t") / name
    folder.mkdir()
    before = set(psutil.Process().children())
    with (
        patch.object(tempfile, "tempdir", str(folder)),
        testing.serve("support.handlers:echo", instances="cpu") as queue,
    ):
        assert queue.submit("secret").result(60) == "secret"
        children = set(psutil.Process().children()) - before
        (server,) = [child for child in children if "-server" in child.name()]
        assert server.net_connections("inet") == []
        (socket,) = {Path(one.laddr) for one in server.net_connections("unix") if one.laddr}
        for path in (socket, socket.parent, Path(server.cwd())):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    assert (os.listdir(folder), socket.parent.exists()) == ([], False)
