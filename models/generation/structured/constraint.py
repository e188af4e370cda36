"""Follows one output through its grammar, and tells which tokens may come next.

That is worked out on the CPU, within the step. So a contrived pattern can hold up one step for some
tenths of a second, before llguidance gives up and its task fails.
"""

import re

from llguidance import LLMatcher

# llguidance's messages quote the grammar that we wrapped around the user's text.
_ABOUT_THE_WRAPPER = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)
_MAX_REASON = 400


class Constraint:
    """One output's place in its grammar. A grammar that cannot go on raises a ValueError."""

    def __init__(self, start: LLMatcher) -> None:
        self._matcher = start.deep_copy()

    @property
    def complete(self) -> bool:
        """Whether the text matches, and nothing may be added to it."""
        return self._matcher.is_stopped()

    def allowed(self) -> bytes:
        """A bit for each token, lowest first, that is set if the token may come next."""
        bits = self._matcher.compute_bitmask()
        check(self._matcher)
        return bits

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        check(self._matcher)


def check(matcher: LLMatcher) -> None:
    """Raise the matcher's error, if it has one. llguidance itself only records it."""
    if not matcher.is_error():
        return
    reason = " ".join(_ABOUT_THE_WRAPPER.sub("", matcher.get_error()).split())
    if reason == "NoExtensionBias":
        reason = "no text matches it"
    elif len(reason) > _MAX_REASON:
        reason = f"{reason[: _MAX_REASON // 2]} ... {reason[-_MAX_REASON // 2 :]}"
    raise ValueError(
        "the json_schema, regex or schema of the tools "
        f"is invalid, unsupported or too costly: {reason}"
    )
