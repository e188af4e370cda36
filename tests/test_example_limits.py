"""The examples that users copy do not answer for a part of their input."""

import runpy

from support.rig import ROOT


def test_the_text_classifier_fails_a_long_text_alone():
    handler = runpy.run_path(ROOT / "examples/text_classifier.py")["Sentiment"]("cpu")
    long, short = handler(["good " * 600, "good"])
    assert "602 tokens, and the limit is 512" in str(long)
    assert short["label"] == "POSITIVE"
