"""Decodes a sound from its bytes, and stops before it grows past its limit.

Only formats that hold their own data are read. A playlist, say, would have other files opened.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

Sound = NDArray[np.float32]

_CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,amr,ogg,mov,matroska,asf,avi,mpeg"
_MAX_RATE = 768_000
_USUAL_BYTES_PER_S = 16_000
"""Browsers record at about this rate, and their files state no length."""
_MAX_SAMPLE = 16
"""Floats may overshoot 1 a little. Far past it, they are whole numbers that were never scaled."""
_GAPS_S = (0.02, 60)
"""A jump in a file's clock within this range is missing sound. Any other is the clock's fault."""
_HEADER_BYTES, _FRAMING_BYTES = 1024, 32
"""What a container may spend on itself, and on each packet."""


class Recording(NamedTuple):
    """A decoded sound."""

    samples: Sound
    missing_ms: int
    """How much of it is silence that stands in for lost frames, so that times stay right."""


def read_sound(value: object, rate: int, max_seconds: int) -> Recording:
    """From a file's bytes or from samples, to one channel at `rate`."""

    def frames() -> Iterable[av.AudioFrame]:
        return _decode(value) if isinstance(value, bytes) else [_frame_of(value, rate)]

    try:
        return _to_one_channel(frames, rate, max_seconds)
    except av.FFmpegError as error:
        raise ValueError(
            f"the sound cannot be read ({error.strerror}); send WAV, MP3, FLAC, Ogg, MP4 or WebM"
        ) from None


def guess_seconds(value: object, rate: int) -> float:
    """The length that a sound states, or else that its size suggests. It decodes nothing."""
    if not isinstance(value, bytes):
        frame = _frame_of(value, rate)
        return frame.samples / frame.sample_rate
    with suppress(av.FFmpegError), _open(value) as file:
        if file.duration:
            return file.duration / av.time_base
    return len(value) / _USUAL_BYTES_PER_S


def _frame_of(value: Any, rate: int) -> av.AudioFrame:
    """From the forms that transformers takes: samples, or an object with them and their rate."""
    if isinstance(value, dict):
        # A data set's row also names the file that its samples came from.
        if unknown := value.keys() - {"raw", "array", "sampling_rate", "path"}:
            raise ValueError(
                f"a sound has no field {min(map(str, unknown))[:100]!r}; "
                'send a file\'s bytes, or {"raw", "sampling_rate"}'
            )
        value, rate = value.get("raw", value.get("array")), value.get("sampling_rate", 0)
    samples = np.asarray(value if isinstance(value, list | np.ndarray) else [])
    if samples.dtype.kind != "f" or samples.ndim != 1 or not samples.size:
        raise ValueError("send a sound as a file's bytes, or as one channel of floats")
    if type(rate) is not int or not 1000 <= rate <= _MAX_RATE:
        raise ValueError(f"sampling_rate must be a whole number from 1000 to {_MAX_RATE}")
    if not (peak := np.abs(samples).max()) <= _MAX_SAMPLE:
        raise ValueError(f"a sample is {peak:g}; scale the samples to lie from -1 to 1")
    frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
    frame.sample_rate = rate
    return frame


def _open(data: bytes) -> InputContainer:
    # A video's first frames are decoded as it is opened, unless they are over max_pixels.
    options = {"format_whitelist": _CONTAINERS, "max_pixels": "1"}
    return av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")


def _decode(data: bytes) -> Iterator[av.AudioFrame]:
    size = len(data.rstrip(b"\0"))  # Recorders and downloads leave zeros after the end.
    if data.startswith(b"OggS"):  # Its length is read from its last page, which must be near.
        data = data[: size + 2**12]
    with _open(data) as file:
        if not file.streams.audio:
            raise ValueError("the file has no sound track")
        yield from _intact_frames(file, size)


def _intact_frames(file: InputContainer, size: int) -> Iterator[av.AudioFrame]:
    """The frames of the track that a player plays. At the end it refuses a mostly damaged file.

    Damage shows as packets that do not decode, or as bytes that FFmpeg passes over without a word.
    """
    track = max(file.streams.audio, key=lambda one: Disposition.default in one.disposition)
    tags = [*file.metadata.values(), *track.metadata.values(), track.codec_context.extradata or b""]
    good, bad, other, seconds = 0, 0, _HEADER_BYTES + sum(map(len, tags)), 0.0
    with suppress(av.FFmpegError):  # What lies past a break in the container counts as unread.
        for packet in file.demux():
            if packet.stream.index != track.index:
                other += packet.size + _FRAMING_BYTES
                continue
            try:
                frames = track.decode(packet)
            except av.FFmpegError:
                bad += len(bytes(packet).rstrip(b"\0"))
                continue
            # Junk can hide at the end of a good packet, which is never larger than its samples.
            raw_size = sum(8 * frame.samples * frame.layout.nb_channels for frame in frames)
            good += min(packet.size, raw_size) + _FRAMING_BYTES
            seconds += sum(frame.samples / max(frame.sample_rate, 1) for frame in frames)
            yield from frames
    # A file's own word on its length may be false, and it may hold large tags. So it takes both.
    # Ogg has no such word: its length is that of its last intact page.
    falls_short = file.format.name == "ogg" or seconds < (file.duration or 0) / av.time_base / 2
    if bad > good or (falls_short and good + other < size / 2):
        raise ValueError(
            f"most of the sound is damaged: only {seconds:.1f} s can be decoded; send a good copy"
        )


def _to_one_channel(
    frames: Callable[[], Iterable[av.AudioFrame]], rate: int, max_seconds: int
) -> Recording:
    """Mix all channels alike. FFmpeg's own mix leaves out one that it takes for a subwoofer's."""
    mixer = _Mixer(rate, max_seconds)
    recording = mixer.mix(frames())
    if (signs := mixer.signs()).min() < 0:
        return _Mixer(rate, max_seconds, signs).mix(frames())
    return recording


class _Mixer:
    """Resamples the frames of one sound, and adds up their channels."""

    def __init__(self, rate: int, max_seconds: int, signs: Sound | None = None) -> None:
        self._rate, self._max_seconds, self._signs = rate, max_seconds, signs
        self._samples = bytearray()
        self._products = np.zeros((1, 1))
        """For each two channels, the sum of the products of their samples."""

    def mix(self, frames: Iterable[av.AudioFrame]) -> Recording:
        resampler, form = av.AudioResampler(), None
        start, seconds, missing = None, 0.0, 0.0
        for frame in frames:
            if not 0 < frame.sample_rate <= _MAX_RATE:
                raise ValueError(
                    f"the sample rate is {frame.sample_rate}; the limit is {_MAX_RATE}"
                )
            # Files that were joined end to end may differ in rate and channels.
            if form != (form := (frame.sample_rate, frame.layout.name, frame.format.name)):
                self._add(resampler.resample(None))
                resampler = av.AudioResampler("flt", frame.layout, self._rate)
            time = frame.time or 0.0
            start = time if start is None else start
            if _GAPS_S[0] < (gap := time - start - seconds) < _GAPS_S[1]:
                self._samples.extend(bytes(4 * round(gap * self._rate)))
                seconds, missing = seconds + gap, missing + gap
            # A file's own word on its length may be missing or false.
            if round(seconds := seconds + frame.samples / frame.sample_rate, 6) > self._max_seconds:
                raise ValueError(
                    f"the sound is longer than max_seconds, {self._max_seconds}; split it"
                )
            self._add(resampler.resample(frame))
        self._add(resampler.resample(None))
        if not self._samples:
            raise ValueError("the sound is empty")
        if not np.isfinite(self._products).all():
            raise ValueError("the sound has samples that are not finite numbers")
        samples = np.frombuffer(self._samples, np.float32)
        samples /= (np.count_nonzero(self._products.diagonal()) or 1) ** 0.5
        return Recording(samples, round(1000 * missing))

    def signs(self) -> Sound:
        """-1 for a channel that was wired the wrong way round, and would cancel the loudest."""
        energies = self._products.diagonal()
        opposed = self._products[energies.argmax()] < -0.5 * np.sqrt(energies * energies.max())
        return np.where(opposed, -1, 1).astype(np.float32)

    def _add(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            count = frame.layout.nb_channels
            channels: Any = frame.to_ndarray().reshape(-1, count)
            if count > len(self._products):
                self._products = np.pad(self._products, (0, count - len(self._products)))
            self._products[:count, :count] += channels.T @ channels
            signs = np.ones(count, np.float32) if self._signs is None else self._signs[:count]
            self._samples.extend((channels @ signs).tobytes())
