"""Sounds and images for tests, made on the spot."""

import io
import subprocess

import av
import numpy as np
from PIL import Image


def speak(words, voice="en-us"):
    """A WAV file. It needs espeak-ng."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "140", words]
    return subprocess.run(command, capture_output=True, check=True).stdout


def spoken(words, voice="en-us"):
    """Samples at 16 kHz. It needs espeak-ng."""
    resampler = av.AudioResampler("flt", "mono", 16000)
    with av.open(io.BytesIO(speak(words, voice))) as file:
        frames = [one for frame in file.decode(audio=0) for one in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, int(seconds * 16000)).astype("f4")


def tone(seconds, rate=16000, hertz=440):
    return np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate).astype("f4") / 2


def sound_file(samples, container, codec, rate=16000, layout="mono"):
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def image_file(image, kind="png", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def stripes(height=48, width=64, every=8):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[:, ::every] = 255
    return pixels
