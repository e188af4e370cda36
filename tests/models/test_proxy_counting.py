"""The tokens of a stream for which the server has given no counts."""

import pytest

from jitney.models.proxy.counting import Estimate, asking_for_counts

WORDS = "abcd" * 5


@pytest.mark.parametrize(
    "chunk",
    [
        WORDS,
        {"id": "long-id", "choices": [{"index": 0, "text": WORDS}]},
        {"choices": [{"delta": {"role": "assistant", "content": WORDS}}]},
        {"type": "response.output_text.delta", "item_id": "long-id", "delta": WORDS},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": WORDS}},
    ],
)
def test_only_texts_count_and_no_picture(chunk):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 999}}
    messages = [{"role": "user", "content": [{"type": "text", "text": WORDS * 2}, picture]}]
    estimate = Estimate({"path": "/chat/completions", "body": {"messages": messages}})
    assert estimate.usage() == {}
    estimate.add(chunk)
    assert estimate.usage() == {"prompt_tokens": 10, "output_tokens": 5}


def test_no_spelling_keeps_the_server_from_counting():
    body = {"Stream": True, "stream_options": {"include_usage": True}, "STREAM_OPTIONS": None}
    asking = asking_for_counts({"path": "/completions", "body": body})
    assert asking["body"] == {"Stream": True, "stream_options": {"include_usage": True}}
