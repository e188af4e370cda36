"""Cuts a sound at its pauses into windows that a model can read, and leaves out what is silent.

Silence is told by steadiness, not by level. Hiss and hum keep the same power in every band of
frequencies, and speech does not, however quiet it is.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .sounds import Sound

_FRAMES_PER_S = 10
_BANDS_HZ = (100, 400, 700, 1000, 1500, 2000, 2500, 3000, 4000)
_LONG_S, _SHORT_S = 30, 2
_RISES = {_LONG_S: 4, _SHORT_S: 8}
"""A frame is heard if a band has this many times the power that it has in a stretch's pauses.

A short stretch tells that power less exactly, so it takes a greater rise.
"""
_FAINTEST = 1e-12
"""The power of a band in digital silence: below that of the rounding to 16 bits."""
_MARGIN = _FRAMES_PER_S
"""The frames that are kept on both sides of a sound, since words begin and end softly."""


def split_at_pauses(sound: Sound, rate: int, max_seconds: float) -> list[slice]:
    """Windows of at most `max_seconds`, in order, that hold all of the sound that is not silent."""
    step, room = rate // _FRAMES_PER_S, int(max_seconds * _FRAMES_PER_S)
    powers = _band_powers(sound, rate)
    heard = np.flatnonzero(_is_heard(powers))
    loudness = np.convolve(powers.sum(axis=1), np.ones(3))[1:-1]
    windows, end = [], 0
    while len(heard := heard[heard >= end]):
        start = max(end, int(heard[0]) - _MARGIN)
        end = min(start + room, len(powers))
        if heard[-1] >= end:  # More follows, so it ends where its last half is quietest.
            end -= 1 + int(loudness[(start + end) // 2 : end][::-1].argmin())
        end = min(end, int(heard[heard < end].max(initial=start)) + 1 + _MARGIN)
        windows.append(slice(start * step, min(end * step, len(sound))))
    return windows


def _band_powers(sound: Sound, rate: int) -> NDArray[np.float32]:
    """For each frame, the mean square of the sound in each band."""
    step = rate // _FRAMES_PER_S
    taper = np.hanning(step).astype(np.float32) / step
    bins = list(pairwise(hertz // _FRAMES_PER_S for hertz in _BANDS_HZ))
    rows = []
    for start in range(0, len(sound), 600 * step):  # A minute at a time, to bound the memory.
        part = sound[start : start + 600 * step]
        frames = np.pad(part, (0, -len(part) % step)).reshape(-1, step)
        if len(part) % step and len(sound) >= step:  # The step to the padding would be a click.
            frames[-1] = sound[-step:]
        spectra = np.abs(np.fft.rfft(frames * taper)) ** 2
        rows.append(np.stack([spectra[:, low:high].sum(axis=1) for low, high in bins], axis=1))
    return np.concatenate(rows)


def _is_heard(powers: NDArray[np.float32]) -> NDArray[np.bool_]:
    """A frame is compared with the half minute around it, and with the two seconds around it.

    The first keeps a long note. The second keeps quiet words that follow a louder noise.
    """
    heard = np.zeros(len(powers), np.bool_)
    for seconds, rise in _RISES.items():
        count = -(-len(powers) // (seconds * _FRAMES_PER_S))
        for frames in np.array_split(np.arange(len(powers)), count):
            sounding = frames[powers[frames].max(axis=1) > _FAINTEST]
            if len(sounding) >= _FRAMES_PER_S:
                floor = np.percentile(powers[sounding], 20, axis=0)
                heard[frames] |= (powers[frames] > rise * floor + _FAINTEST).any(axis=1)
            elif seconds == _LONG_S:  # There is too little to tell what is steady.
                heard[sounding] = True
    return heard
