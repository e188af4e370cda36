"""`jitney map --retry-failed` sends only the rows that have failed."""

import json

import numpy as np

from support.programs import needs
from support.s3 import s3_server

TEXTS = "a\nflaky:1\nb\nrefuse\n"


def test_the_failed_rows_run_into_their_places(rig):
    rig.worker(max_attempts=1)
    command = "map", "q", "in.txt", "--output", "out.jsonl"
    (rig.folder / "in.txt").write_text(TEXTS)
    assert rig.cli(*command).returncode == 3
    first = rig.cli(*command, "--retry-failed")
    assert (first.returncode, first.stderr.splitlines()[-1]) == (
        3,
        "2 rows ran again, and 1 failed.",
    )
    (rig.folder / "in.txt").write_text(TEXTS.replace("refuse", "mended"))
    before = len(rig.seen())
    second = rig.cli(*command, "--retry-failed")
    assert (second.returncode, second.stderr) == (0, "1 row ran again, and 0 failed.\n")
    records = map(json.loads, (rig.folder / "out.jsonl").read_text().splitlines())
    assert [record["output"] for record in records] == ["A", "FLAKY:1", "B", "MENDED"]
    assert rig.seen()[before:] == ["mended"]


def test_it_needs_an_output_and_no_other_way_to_treat_that(rig):
    for more in ([], ["--output", "out.jsonl", "--overwrite"]):
        refused = rig.cli("map", "q", "--retry-failed", *more, stdin=TEXTS)
        assert (refused.returncode, "needs --output" in refused.stderr) == (1, True)


@needs("rclone")
def test_a_remote_output_is_replaced_even_if_its_size_stays(rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    (folder / "data").mkdir()
    rig.worker("q=support.handlers:echo")
    command = "map", "q", "in.jsonl", "--column", "v", "--output", "s3://data/out.npy"
    with s3_server(folder) as variables:
        for second, more in (('"no vector"', []), ("[2.0]", ["--retry-failed"])):
            (rig.folder / "in.jsonl").write_text(f'{{"v": [1.0]}}\n{{"v": {second}}}\n')
            done = rig.cli(*command, *more, **variables, XDG_STATE_HOME=str(rig.folder))
    assert (done.returncode, np.load(folder / "data/out.npy").tolist()) == (0, [[1.0], [2.0]])
