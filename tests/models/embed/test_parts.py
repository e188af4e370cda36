"""Where a long text is cut. Here a token is a word, or a character that is not ASCII."""

import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitney.models.embed.parts import cut
from jitney.models.lengths import TextTooLong

SENTENCE = "The first rider has waited\nlong enough, so the driver pulls out. "


def tokens(text):
    return len(re.findall(r"[!-~]{1,8}|\S", text))


def parts_of(text, room=50):
    return [text[span] for span in cut(text, tokens, room, overlap=False)]


texts = st.lists(
    st.sampled_from(["word ", "End. ", "\n", "\n\n", " " * 200, "a" * 90, "東京", "。", "🚌"])
).map(lambda pieces: "".join(pieces) * 5)


@settings(deadline=None, database=None)
@given(texts, st.integers(1, 40))
def test_parts_fit_and_make_up_the_text(text, room):
    parts = parts_of(text, room)
    assert "".join(parts) == text
    assert max(map(tokens, parts)) <= room


@settings(deadline=None, database=None)
@given(texts, st.integers(1, 40))
def test_windows_fit_and_leave_no_gap(text, room):
    spans = list(cut(text, tokens, room, overlap=True))
    assert (spans[0].start, spans[-1].stop) == (0, len(text))
    assert all(one.start < later.start <= one.stop for one, later in pairwise(spans))
    assert max(tokens(text[span]) for span in spans) <= room


def test_windows_overlap_by_one_to_two_fifths():
    spans = list(cut(SENTENCE * 100, tokens, 100, overlap=True))
    shares = [(one.stop - later.start) / (one.stop - one.start) for one, later in pairwise(spans)]
    assert 0.19 < min(shares) <= max(shares) <= 0.4


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ((SENTENCE * 2 + "\n\n") * 30, "\n\n"),
        (SENTENCE * 30, "out. "),
        ("東京に行きます。今日は、晴れ。" * 30, "。"),
        ("a row of cells\n" * 90, "cells\n"),
        ("late " * 300, "late "),
    ],
    ids=["paragraph", "sentence", "chinese sentence", "line", "word"],
)
def test_a_part_ends_at_the_best_break_that_the_text_has(text, ending):
    parts = parts_of(text)
    assert len(parts) > 4
    assert all(part.endswith(ending) for part in parts)


@pytest.mark.parametrize(
    "character",
    ["👨\u200d👩\u200d👧", "👍🏽", "🇩🇪", "か\u3099", "ที่"],
    ids=["family", "skin tone", "flag", "combining mark", "thai"],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_text_without_spaces_is_not_cut_inside_a_character(character, overlap):
    text = character * 300
    spans = list(cut(text, tokens, 47, overlap))
    assert len(spans) > 4
    assert {text[span].replace(character, "") for span in spans} == {""}


def test_minified_code_is_not_cut_inside_a_name():
    parts = parts_of("total+=price(item);" * 300)
    assert set(re.findall(r"\w+", " ".join(parts))) == {"total", "price", "item"}


def test_prose_is_counted_little_more_than_once():
    counted, text = [], SENTENCE * 1000
    parts = list(cut(text, lambda part: counted.append(part) or tokens(part), 250, overlap=False))
    assert sum(map(len, counted)) < 1.2 * len(text)
    assert len(parts) < 1.2 * tokens(text) / 250


def test_a_character_that_cannot_fit_is_refused():
    with pytest.raises(TextTooLong, match="character 0 of the text alone has more than 2 tokens"):
        list(cut("🚌🚌", lambda part: len(part.encode()), 2, overlap=False))
