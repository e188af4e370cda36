"""Sounds as people save them, and files that are made to do harm."""

import io
import wave

import av
import numpy as np
import pytest

from jitney.models.pipeline.sounds import read_sound
from support.media import image_file, sound_file, stripes, tone

RANDOM = np.random.default_rng(0)
PACKED = {"mp3": "libmp3lame", "adts": "aac", "flac": "flac", "ogg": "libopus", "webm": "libopus"}


def assert_is_the_tone(recording):
    sound = recording.samples
    assert recording.missing_ms == 0
    assert (sound.dtype, len(sound)) == ("f4", pytest.approx(16000, abs=2000))
    assert np.abs(np.fft.rfft(sound[:15000], 16000)).argmax() == 440
    assert sound[4000:12000].std() == pytest.approx(tone(1).std(), rel=0.1)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s16le", 44100, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_s24le", 96000, "5.1"),
        ("aiff", "pcm_s16be", 22050, "mono"),
        ("flac", "flac", 16000, "mono"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("webm", "libopus", 48000, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
        ("adts", "aac", 32000, "mono"),
    ],
)
def test_every_usual_file_gives_one_channel_at_the_models_rate(container, codec, rate, layout):
    file = sound_file(tone(1, rate), container, codec, rate, layout)
    assert_is_the_tone(read_sound(file, 16000, 2))


def test_a_video_gives_its_sound_track():
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        video, audio = output.add_stream("mpeg4"), output.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(1)[None], "flt", "mono")
        frame.sample_rate = 16000
        output.mux([*video.encode(av.VideoFrame.from_ndarray(stripes())), *video.encode(None)])
        output.mux([*audio.encode(frame), *audio.encode(None)])
    assert_is_the_tone(read_sound(file.getvalue(), 16000, 2))


def test_samples_are_taken_as_transformers_takes_them():
    np.testing.assert_array_equal(read_sound(tone(1), 16000, 1).samples, tone(1))
    assert_is_the_tone(read_sound({"raw": tone(1, 8000).tolist(), "sampling_rate": 8000}, 16000, 1))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            sound_file(np.zeros(600 * 8000, "f4"), "flac", "flac", 8000),
            "longer than max_seconds, 9",
        ),
        (sound_file(tone(4000, 1, 0.1), "wav", "pcm_s16le", 1), "longer than max_seconds, 9"),
        (b"", "cannot be read"),
        (image_file(stripes()), "cannot be read"),
        ({"path": "tone.wav"}, "as a file's bytes"),
        ({"raw": [0.5]}, "sampling_rate must be"),
        (np.zeros((2, 100)), "one channel"),
        ({"raw": [0.5], "sampling_rate": 8000, "stride": [1, 1]}, "no field 'stride'"),
        (tone(1) * 32767, "scale the samples"),
        (np.float32([0, np.nan]), "a sample is nan"),
        (sound_file(np.full(99, np.nan, "f4"), "wav", "pcm_f32le"), "not finite"),
    ],
    ids=[
        "silence",
        "one hertz",
        "empty",
        "image",
        "path",
        "no rate",
        "stereo",
        "stride",
        "unscaled",
        "nan",
        "nan in a file",
    ],
)
def test_a_bad_sound_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        read_sound(value, 16000, 9)


def test_a_playlist_does_not_open_the_file_that_it_names(tmp_path):
    (tmp_path / "tone.wav").write_bytes(sound_file(tone(1), "wav", "pcm_s16le"))
    with pytest.raises(ValueError, match="cannot be read"):
        read_sound(b"ffconcat version 1.0\nfile tone.wav\n", 16000, 9)


def rising(container):
    """Four seconds: 440 Hz, and 880 Hz in the last. The noise keeps the bytes evenly spread."""
    samples = np.concatenate([tone(3, 48000), tone(1, 48000, 880)])
    samples += RANDOM.normal(0, 0.05, len(samples)).astype("f4")
    return sound_file(samples, container, PACKED[container], 48000)


def pitch(sound, start, end):
    return np.abs(np.fft.rfft(sound[int(16000 * start) : int(16000 * end)], 16000)).argmax()


@pytest.mark.parametrize("container", PACKED)
def test_zeros_after_the_end_of_a_file_change_nothing(container):
    file = rising(container)
    clean, padded = read_sound(file, 16000, 9), read_sound(file + bytes(3 * len(file)), 16000, 9)
    assert len(padded.samples) == pytest.approx(len(clean.samples), abs=400)
    np.testing.assert_allclose(padded.samples[:63000], clean.samples[:63000], atol=1e-4)


@pytest.mark.parametrize("container", ["mp3", "adts", "flac", "ogg"])
def test_what_follows_a_damaged_frame_is_decoded_at_its_own_time(container):
    file = bytearray(rising(container))
    file[len(file) // 3 : len(file) // 3 + 400] = np.random.default_rng(1).bytes(400)
    sound = read_sound(bytes(file), 16000, 9).samples
    assert len(sound) == pytest.approx(64000, abs=1600)
    assert (pitch(sound, 0, 0.9), pitch(sound, 3.1, 3.9)) == (440, 880)


def test_the_length_of_lost_frames_is_reported():
    file = bytearray(rising("flac"))
    file[len(file) // 4 : len(file) // 2] = bytes(len(file) // 2 - len(file) // 4)
    assert read_sound(bytes(file), 16000, 9).missing_ms == pytest.approx(1000, abs=250)


@pytest.mark.parametrize("junk", [bytes, np.random.default_rng(2).bytes], ids=["zeros", "noise"])
@pytest.mark.parametrize("container", PACKED)
def test_a_file_that_is_mostly_damaged_is_refused(container, junk):
    file = bytearray(rising(container))
    start, end = len(file) * 27 // 100, len(file) * 97 // 100
    file[start:end] = junk(end - start)
    with pytest.raises(ValueError, match="most of the sound is damaged"):
        read_sound(bytes(file), 16000, 9)


def test_files_of_two_rates_that_were_joined_are_both_heard():
    first = sound_file(tone(1, 44100), "adts", "aac", 44100, "stereo")
    second = sound_file(tone(1, 22050, 880), "adts", "aac", 22050)
    sound = read_sound(first + second, 16000, 9).samples
    assert (pitch(sound, 0.1, 0.9), pitch(sound, 1.3, 2)) == (440, 880)


def wav_file(*channels):
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((len(channels), 2, 16000, 0, "NONE", ""))
        output.writeframes((np.stack(channels, axis=1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize(("count", "place"), [(2, 1), (3, 2), (6, 3), (10, 9)])
def test_any_one_channel_is_heard(count, place):
    channels = [tone(1) * (number == place) for number in range(count)]
    assert_is_the_tone(read_sound(wav_file(*channels), 16000, 2))


def test_channels_of_opposite_polarity_do_not_cancel():
    opposed, alike = (read_sound(wav_file(tone(1), sign * tone(1)), 16000, 2) for sign in (-1, 1))
    np.testing.assert_allclose(opposed.samples, alike.samples, atol=1e-4)


def test_the_track_that_a_player_plays_is_read():
    with av.open(file := io.BytesIO(), "w", "matroska") as output:
        tracks = {hertz: output.add_stream("flac", 16000, layout="mono") for hertz in (880, 440)}
        tracks[440].disposition = av.stream.Disposition.default
        for hertz, track in tracks.items():
            frame = av.AudioFrame.from_ndarray(tone(1, hertz=hertz)[None], "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            output.mux([*track.encode(frame), *track.encode(None)])
    assert_is_the_tone(read_sound(file.getvalue(), 16000, 2))
