"""Cuts a long text into parts that each fit a model, at the best breaks that it has.

Two splitter libraries were tried on this project's docs. semchunk ended a third of its parts inside
a sentence, since it prefers any line break. semantic-text-splitter tokenised the text nine times.
"""

from collections.abc import Callable, Iterator

import regex  # type: ignore[import-untyped]

from ..lengths import TextTooLong

MAX_CHARS_PER_TOKEN = 16
"""Real text has fewer, so a text with more characters than this allows is likely too long."""

# The best kind first, each with the share of the range at whose start it is not looked for.
_BREAKS = [
    (regex.compile(r"\n[^\S\n]*\n\s*"), 1 / 2),
    (regex.compile(r"[.!?\u2026\u061f\u0964]['\"\u2019\u201d)\]]*\s+"), 1 / 4),
    (
        regex.compile(r"[\u3002\uff01\uff1f][\u300d\u300f\u201d\uff09]*\s*"),
        1 / 4,
    ),  # Chinese, Japanese
    (regex.compile(r"\n"), 1 / 2),
    (regex.compile(r"\s+|[\u3001\uff0c]"), 0),
    # Unicode's word boundaries, which leave an emoji whole, and a mark with its letter.
    (regex.compile(r"(?sw).\b(?=.)"), 1 / 2),
]
_AIM, _ENOUGH = 0.95, 0.75
"""The share of the room that a guess tries to fill, and the share at which guessing stops."""
_MIN_OVERLAP, _MAX_OVERLAP = 0.2, 0.4


def cut(text: str, count: Callable[[str], int], room: int, overlap: bool) -> Iterator[slice]:
    """Parts that together cover the text. `count` gives at most `room` tokens for each.

    Without `overlap`, each part begins where the one before it ends.
    """
    start, reach = 0, 4 * room
    while True:
        end, reach = _end_of_part(text, start, reach, count, room)
        yield slice(start, end)
        if end == len(text):
            return
        size = end - start if overlap else 0
        start = _last_break(text, end - int(size * _MAX_OVERLAP), end - int(size * _MIN_OVERLAP))


def _end_of_part(
    text: str, start: int, reach: int, count: Callable[[str], int], room: int
) -> tuple[int, int]:
    """Where the part ends, and a guess at how many characters the next one can have.

    `reach` is such a guess for this part. It is corrected until the part fits and is full enough.
    """
    fits, too_far, best = 0, room * MAX_CHARS_PER_TOKEN + 1, start
    while too_far - fits > 1:
        margin = max(1, (too_far - fits) // 32)  # So each try narrows the range.
        reach = min(max(reach, fits + margin), too_far - margin)
        end = len(text) if start + reach >= len(text) else _last_break(text, start, start + reach)
        tokens = count(text[start:end])
        full = room * (end - start) / max(tokens, 1)
        if tokens > room:
            too_far = min(reach, end - start)
        elif end == len(text) or reach >= min(full, too_far) * _ENOUGH:
            return end, int(full * _AIM)
        else:
            fits, best = reach, end
        reach = int(full * _AIM)
    if best == start:
        raise TextTooLong(f"character {start} of the text alone has more than {room} tokens")
    return best, reach


def _last_break(text: str, first: int, last: int) -> int:
    """The last of the best places to cut between `first` and `last`, or else `last`."""
    for pattern, skipped in _BREAKS:
        if found := list(pattern.finditer(text, first + int((last - first) * skipped), last)):
            return int(found[-1].end())
    return last
