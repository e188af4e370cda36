import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.trace import get_current_span

from jitney.base.tracing.context import new_traceparent, read_traceparent, traceparent_of
from jitney.base.tracing.provider import parent_context
from support.collector import PARENT, TRACE, TRACEPARENT


@pytest.mark.parametrize("header", [TRACEPARENT, f" {TRACEPARENT}\t", f"01{TRACEPARENT[2:]}-more"])
def test_a_valid_header_is_spelt_as_version_00(header):
    assert read_traceparent(header) == TRACEPARENT


@pytest.mark.parametrize(
    "header",
    [
        *(None, 7, "", TRACEPARENT.upper(), TRACEPARENT[:-1], f"{TRACEPARENT}-more"),
        *(f"ff{TRACEPARENT[2:]}", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-{'0' * 16}-01"),
    ],
)
def test_an_invalid_header_is_ignored(header):
    assert read_traceparent(header) == ""


@given(st.integers(0, 55), st.integers(0, 2), st.text("0f1G- ", max_size=3))
def test_a_header_means_what_it_means_to_opentelemetry(place, cut, text):
    header = TRACEPARENT[:place] + text + TRACEPARENT[place + cut :]
    theirs = get_current_span(parent_context(header)).get_span_context()
    assert read_traceparent(header) == (traceparent_of(theirs) if theirs.is_valid else "")


def test_a_new_context_is_valid_and_new():
    made = new_traceparent()
    assert read_traceparent(made) == made != new_traceparent()
