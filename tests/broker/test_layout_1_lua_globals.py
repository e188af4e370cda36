"""Layout 1 pastes its Lua files together, so no linter can check their names one file at a time."""

import os
import re
import shutil
import subprocess

import pytest

from jitney.broker.redis import scripts

GIVEN_BY_REDIS = {"ARGV", "KEYS", "redis", "cjson", "cmsgpack", "struct", "string", "table", "math"}
GIVEN_BY_REDIS |= {"ipairs", "pairs", "next", "select", "unpack", "pcall", "type", "tonumber"}
GIVEN_BY_REDIS |= {"setmetatable"}


@pytest.mark.skipif(not (shutil.which("luac5.1") or os.environ.get("CI")), reason="needs luac5.1")
@pytest.mark.parametrize("name", scripts.NAMES)
def test_a_script_uses_no_name_that_it_cannot_see(name):
    """Redis would tell only when the line runs, and some run only after a rare fault."""
    source = scripts.load_all()[scripts.NAMES.index(name)][2].partition("\n")[2]
    listing = subprocess.check_output(["luac5.1", "-p", "-l", "-"], input=source, text=True)
    names = set(re.findall(r"[GS]ETGLOBAL.*; (\w+)", listing))
    assert "redis" in names
    assert names <= GIVEN_BY_REDIS
