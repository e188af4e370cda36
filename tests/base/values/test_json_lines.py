import json
import sys

import numpy as np

from jitney.base.values.json_lines import json_line, to_json


def test_no_character_splits_a_line():
    text = "".join(chr(at) for at in range(sys.maxunicode + 1) if not 0xD800 <= at <= 0xDFFF)
    (line,) = json_line({text: text}).decode().splitlines()
    assert json.loads(line) == {text: text}


def test_other_characters_are_not_escaped():
    assert json_line("Å é 東京 …") == '"Å é 東京 …"\n'.encode()


def test_an_infinity_keeps_its_sign():
    value = {"scores": np.float32([np.inf, 1]), "worst": [-np.inf], "none": None}
    assert to_json(value) == b'{"scores":["Infinity",1.0],"worst":["-Infinity"],"none":null}'


def test_nan_is_null():
    assert to_json([np.nan]) == b"[null]"
