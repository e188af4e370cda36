"""Parsing a piece at a time gives what parsing the whole gives. Pieces are tiny here."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitney import TaskRejected
from jitney.base.values import codec
from jitney.gateway.errors import ApiError
from jitney.gateway.http import outline, parsing

TEXTS = st.text('"\\[]{},: \n\x00aé€😀', max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(TEXTS, inner, max_size=20),
    max_leaves=40,
)


def parse(text, field):
    with patch.object(parsing, "_PIECE_BYTES", 48), patch.object(outline, "_BLOCK_BYTES", 23):
        return parsing.parse(bytearray(text), field)


@settings(max_examples=60)
@given(VALUES, st.booleans(), st.sampled_from([None, 1]), st.sampled_from(["utf-8", "utf-16"]))
def test_an_input_gets_the_bytes_that_its_value_would(value, escaped, indent, encoding):
    for field, sent in (("input", value), ("inputs", [0, value])):
        text = json.dumps({"id": "a", field: sent, "size": 1}, ensure_ascii=escaped, indent=indent)
        fields = parse(text.encode(encoding), field)
        assert codec.encode(fields) == codec.encode(json.loads(text))


@settings(max_examples=200)
@given(st.integers(0, 150), st.integers(0, 2), st.text('"\\[]{},: 1', max_size=2))
def test_a_damaged_text_is_refused_exactly_if_it_is_not_json(at, cut, put):
    value = [{"a": [1, 2, [], {}] * 4, "b\\": 'c"' * 20}, [[[3]] * 9], "d"]
    whole = json.dumps({"input": value}, separators=(",", ":"))
    text = whole[:at] + put + whole[at + cut :]
    try:
        expected = json.loads(text)
    except ValueError:
        with pytest.raises(ApiError, match="not JSON"):
            parse(text.encode(), "input")
    else:
        assert codec.encode(parse(text.encode(), "input")) == codec.encode(expected)


@pytest.mark.parametrize("length", [0, 15, 16, 31, 32, 255, 256, 65_535, 65_536])
def test_lengths_are_spelt_as_the_codec_spells_them(length):
    value = [[0] * length, dict.fromkeys(map(str, range(length)))]
    text = json.dumps({"input": value}, indent=40).encode()
    assert codec.encode(parsing.parse(bytearray(text), "input")["input"]) == codec.encode(value)
    assert codec.encode(parsing.encoded_text(b"a" * length)) == codec.encode("a" * length)


def test_an_input_that_cannot_be_sent_is_refused_alone():
    deepest, too_deep = ("[" * depth + "]" * depth for depth in (100, 101))
    text = f'{{"inputs": [{deepest}, {too_deep}, {2**70}, "\\ud800", 1]}}'
    inputs = parse(text.encode(), "inputs")["inputs"]
    assert [isinstance(one, TaskRejected) for one in inputs] == [False, True, True, True, False]


def test_a_large_body_takes_what_a_small_one_does():
    long, odd = "é" * 70_000, '"metadata": [NaN, -Infinity, 1e999, "\\ud83d"]'
    text = f'{{"prompt": "{long}", {odd}}}'
    assert repr(parse(text.encode(), None)) == repr(json.loads(text))

    text = f'{{"inputs": ["{long}\\ud83d", Infinity{" " * 100}]}}'
    cut, infinite = parse(text.encode(), "inputs")["inputs"]
    assert isinstance(cut, TaskRejected)
    assert codec.encode(infinite) == codec.encode(float("inf"))
