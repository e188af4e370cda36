"""The form of a transcription is applied or refused, and a subtitle's words stay words."""

import httpx2
import pytest

from jitney.gateway.inference.transcriptions import _read_transcript, _subtitles


@pytest.fixture(scope="module")
def post(start_gateway):
    url = f"{start_gateway().url}/v1/audio/transcriptions"
    return lambda **form: httpx2.post(url, data={"model": "q"} | form, files={"file": b"x"})


def test_a_field_with_two_values_is_refused(post):
    answer = post(language=["en", "fr"])
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "language")


@pytest.mark.parametrize(
    "form", [{"response_format": ["json", "json"]}, {"timestamp_granularities[]": "segment"}]
)
def test_a_repeated_or_default_value_is_answered_as_if_it_were_left_out(post, form):
    assert post(**form).json()["error"] == post().json()["error"]  # No worker serves the queue.


def test_markup_in_a_transcript_is_escaped_in_webvtt():
    cue = _subtitles([{"start": 0, "end": 1, "text": "R&D <unk> --> x"}], "vtt").splitlines()[4]
    assert cue == "R&amp;D &lt;unk&gt; --&gt; x"


def test_silence_has_no_segment():
    assert _read_transcript("q", {"text": ""}) == ("", [])
