"""The command reads large files only as fast as the workers take them."""

import json
import subprocess

from jitney.client.byte_budget import MAX_WINDOW_BYTES
from support.rig import JITNEY
from support.waiting import until

FILE_BYTES, FILES = 2**20, 100


def test_the_window_counts_the_bytes_of_files(rig):
    (folder := rig.folder / "texts").mkdir()
    for number in range(FILES):
        (folder / f"{number:03}.txt").write_text("x" * FILE_BYTES)
    (rig.folder / "own.py").write_text("def lengths(texts): return [*map(len, texts)]")
    rig.worker("q=own:lengths", max_batch_size=4)
    rig.admin().pause(True)
    command = [*JITNEY, "map", "q", str(folder)]
    with subprocess.Popen(command, env=rig.environment, stdout=subprocess.PIPE) as mapping:
        try:
            in_window = MAX_WINDOW_BYTES // FILE_BYTES
            until(lambda: rig.counts().waiting >= in_window)
            rig.await_heartbeat()
            assert rig.counts().waiting == in_window
            rig.admin().pause(False)
            lines = mapping.communicate(timeout=100)[0].splitlines()
        finally:
            mapping.kill()
    assert [json.loads(line)["output"] for line in lines] == [FILE_BYTES] * FILES
