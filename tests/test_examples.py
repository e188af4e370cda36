import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jitney import TaskFailed
from support.rig import ROOT

EXAMPLES = ROOT / "examples"


def run(rig, *command, cwd=EXAMPLES):
    done = subprocess.run(command, cwd=cwd, env=rig.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_text_and_image_classifiers(rig):
    rig.worker(
        "sentiment=text_classifier:Sentiment", "images=image_classifier:Images", cwd=EXAMPLES
    )
    verdicts = rig.queue("sentiment").map(["What a wonderful day.", "This is dreadful."])
    assert [verdict["label"] for verdict in verdicts] == ["POSITIVE", "NEGATIVE"]

    stripes = np.zeros((240, 320, 3), np.uint8)
    stripes[:, ::8] = 255
    images = rig.queue("images")
    alone = images.submit(stripes).result(60)
    Image.fromarray(stripes).save(file := io.BytesIO(), "png")
    batched, flat, _ = images.submit_many([file.getvalue(), stripes[0], 255 - stripes[:100]])
    assert batched.result(60) == {
        "label": alone["label"],
        "score": pytest.approx(alone["score"], abs=1e-4),
    }
    with pytest.raises(TaskFailed, match="ValueError"):
        flat.result(60)
    for script in ("text_classifier.py", "image_classifier.py"):
        assert len(run(rig, sys.executable, script)) >= 2


@pytest.mark.skipif(not (shutil.which("npm") or os.environ.get("CI")), reason="needs Node.js")
def test_the_node_producer(rig):
    folder = shutil.copytree(
        EXAMPLES / "node", rig.folder / "node", ignore=lambda *_: ["node_modules"]
    )
    run(rig, "npm", "install", "--no-audit", "--no-fund", "--prefer-offline", cwd=folder)
    rig.worker()
    good, bad = map(json.loads, run(rig, "node", "producer.mjs", "q", "héllo", "raise", cwd=folder))
    assert good == {"input": "héllo", "status": "ok", "output": "HÉLLO"}
    assert bad == {"input": "raise", "status": "error", "error": "cannot serve raise"}


def test_a_folder_of_text_becomes_a_file_of_named_parts(rig):
    long = "A shared taxi leaves when it is full. " * 40 + "Guide dogs are always welcome."
    texts = {"a.txt": "A short ride.", "empty.txt": "", "more/é.txt": long}
    (rig.folder / "notes/more").mkdir(parents=True)
    for name, text in texts.items():
        (rig.folder / "notes" / name).write_text(text)
    rig.worker("embed=embed", option="long_text=split")
    path = f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for output in ("v.parquet", "v.jsonl"):
        run(rig, "env", path, EXAMPLES / "embed_folder.sh", "notes", output, cwd=rig.folder)
    lines = (rig.folder / "v.jsonl").read_text().splitlines()
    for rows in (pq.read_table(rig.folder / "v.parquet").to_pylist(), [*map(json.loads, lines)]):
        assert [(row["keep"]["name"], row.get("code")) for row in rows] == [
            *zip(texts, [None, "bad_row", None], strict=True)
        ]
        parts = [long[part["start"] : part["end"]] for part in rows[2]["output"]]
        assert (len(parts), "".join(parts)) == (2, long)
        expected = [whole["vector"] for [whole] in rig.queue("embed").map(parts)]
        vectors = [part["vector"] for part in rows[2]["output"]]
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert rig.cli("job", "list", "embed").stdout == ""
