"""A sound is cut where it pauses, and only silence is left out."""

from itertools import pairwise

import numpy as np
import pytest

from jitney.models.pipeline.pauses import split_at_pauses
from support.media import hiss, spoken, tone
from support.programs import needs


@pytest.mark.parametrize(
    "sound",
    [
        hiss(65, 0),
        hiss(65.03, 1e-3),
        hiss(5, 0.1),
        hiss(5.05, 1e-4) + tone(5.05, hertz=50),
        np.concatenate([hiss(2, 0), hiss(3, 1e-3)]),
        hiss(5, 0) + 0.2,
        hiss(0.01, 0),
    ],
    ids=["zeros", "faint hiss", "loud hiss", "hum", "zeros then hiss", "offset", "short"],
)
def test_a_steady_sound_has_no_window(sound):
    assert split_at_pauses(sound, 16000, 30) == []


@needs("espeak-ng")
@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (1e-3, 0), (1e-2, 1e-3), (1, 0.1)])
def test_speech_is_kept_however_quiet_it_is(gain, noise):
    speech = spoken("Good morning, how are you?") * gain
    sound = hiss(50, noise)
    sound[640_000 : 640_000 + len(speech)] += speech
    [window] = split_at_pauses(sound, 16000, 30)
    assert 38 * 16000 < window.start <= 640_000
    assert 640_000 + len(speech) <= window.stop < 45 * 16000


@needs("espeak-ng")
@pytest.mark.parametrize("after_s", [0, 9])
def test_quiet_words_beside_a_louder_noise_are_kept(after_s):
    speech = spoken("Good morning, how are you?") / 100
    sound = np.concatenate([hiss(18, 0.1), speech, hiss(after_s, 0.1)])
    [window] = split_at_pauses(sound, 16000, 30)
    assert window.start <= 18 * 16000 <= window.stop - len(speech)


@needs("espeak-ng")
def test_long_speech_is_cut_between_its_sentences_and_none_is_lost():
    sound = np.tile(spoken("A shared taxi leaves when it is full."), 30)
    windows = split_at_pauses(sound, 16000, 30)
    assert (windows[0].start, windows[-1].stop, len(windows)) == (0, len(sound), 3)
    for first, second in pairwise(windows):
        assert first.stop == second.start <= first.start + 30 * 16000
        assert np.abs(sound[first.stop - 400 : first.stop + 400]).max() < 1e-3
