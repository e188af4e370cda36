"""Settled text only grows, splits no character and shows no part of a stop string."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from jitney.models.generation.text import TextDecoder


def settle(tokenizer, prompt, tokens, stops=()):
    """The settled text after each token, and then at the end."""
    decoder, history = TextDecoder(tokenizer, prompt, stops), []
    for token in tokens:
        decoder.push(token)
        history.append(decoder.settled)
        if decoder.stopped:
            break
    decoder.finish()
    return [*history, decoder.settled]


@pytest.mark.parametrize(
    ("text", "stops", "history"),
    [
        ("aé🚌", (), ["a", "a", "aé", "aé", "aé", "aé", "aé🚌", "aé🚌"]),
        ("aENDb", ("END",), ["a", "a", "a", "a", "a"]),
        ("aENb", ("END",), ["a", "a", "a", "aENb", "aENb"]),
        ("aEN", ("END",), ["a", "a", "a", "aEN"]),
        ("aaab", ("aab",), ["", "", "a", "a", "a"]),
        ("abc", ("c", "bc"), ["a", "a", "a", "a"]),
    ],
)
def test_examples(byte_tokenizer, text, stops, history):
    encode = byte_tokenizer.encode
    assert settle(byte_tokenizer, encode("東"), encode(text), stops) == history


def test_any_bytes_decode_as_they_would_all_at_once(byte_tokenizer):
    rng = random.Random(0)
    alphabet = byte_tokenizer.encode("abé東<end>")
    for _ in range(300):
        tokens = rng.choices(alphabet, k=20)
        stop = "".join(rng.choices("abé", k=2))
        whole = byte_tokenizer.decode(tokens, skip_special_tokens=True).partition(stop)[0]
        history = settle(byte_tokenizer, alphabet[:1], tokens, (stop,))
        assert history[-1] == whole
        assert all(map(whole.startswith, history))


def test_a_tokeniser_that_strips_the_first_space_keeps_it_in_a_continuation():
    pieces = ["▁the", "▁bus", "<0xC3>", "<0xA9>", "<s>"]
    inner = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    assert settle(tokenizer, [0], [1, 4, 0, 2, 3])[-1] == " bus theé"
    assert settle(tokenizer, [0, 2, 3], [2, 3, 1])[-1] == "é bus"
