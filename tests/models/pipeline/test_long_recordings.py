"""An hour of speech holds up no short clip, and stops soon after it is cancelled."""

import time

import numpy as np
import pytest

from jitney import TaskRejected
from jitney.base.engine import EngineTask
from jitney.base.values import codec
from jitney.config import QueueSettings
from jitney.models.pipeline import Pipeline
from jitney.worker.messages import Abort, Add, Load
from jitney.worker.runtime.assembly import Loaded, assemble
from jitney.worker.runtime.serving import serve
from support.media import hiss, sound_file, speak, spoken
from support.programs import needs
from support.waiting import until

pytestmark = needs("espeak-ng")

MODEL = "openai/whisper-tiny"
LONG, SHORT = 1, 2


@pytest.fixture(scope="module")
def clip():
    return speak("Thank you very much.")


def recording(seconds):
    """Pieces of AAC can be joined end to end, which spares encoding all of it."""
    piece = np.concatenate([spoken("Good morning, how are you?"), hiss(10, 0)])[: 156 * 1024]
    return sound_file(piece, "adts", "aac") * int(seconds / 10.1)


@pytest.fixture(scope="module")
def handler():
    return Pipeline(model=MODEL, num_beams=1)


class Script:
    """Gives an instance each batch once it has sent so many reports, and cancels the long task."""

    def __init__(self, batches, cancel_after):
        self._batches, self._cancel_after = batches, cancel_after
        self.reports = []

    def claim(self, wait=True):
        inputs = self._batches.pop(len(self.reports), {})
        tasks = [EngineTask(key, codec.encode(data, "msgpack")) for key, data in inputs.items()]
        return Add(len(self.reports) + 1, tasks) if tasks else None

    def aborted(self):
        return [Abort(1, [LONG])] if len(self.reports) == self._cancel_after else []

    def report(self, report):
        self.reports.append(report)

    def play(self, handler):
        load = Load.of(QueueSettings(handler="pipeline", model=MODEL), "cpu", "info", "json")
        serve(assemble(Loaded(handler, is_built_in=True), load, print), self)
        return self.reports


def test_a_clip_that_arrives_during_a_recording_takes_the_next_step(handler, clip):
    reports = Script({0: {LONG: recording(3600)}, 2: {SHORT: clip}}, cancel_after=4).play(handler)
    assert [report.batch for report in reports] == [1, 1, 3, 1, 1]
    assert "Thank you" in codec.decode(reports[2].outputs[SHORT], "msgpack")["text"]


def test_a_clip_in_the_batch_of_a_recording_ends_before_that_is_decoded(handler, clip):
    reports = Script({0: {LONG: recording(3600), SHORT: clip}}, cancel_after=2).play(handler)
    assert [[*one.outputs, *one.failures] for one in reports] == [[], [SHORT], [LONG]]


def test_a_paused_recording_keeps_its_own_text_usage_and_time(handler, clip):
    *_, alone = Script({0: {LONG: recording(65)}}, cancel_after=None).play(handler)
    began = time.monotonic()
    reports = Script({0: {LONG: recording(65)}, 1: {SHORT: clip}}, cancel_after=None).play(handler)
    assert (reports[-1].outputs, reports[-1].usage) == (alone.outputs, alone.usage)
    assert reports[-1].device_s + reports[1].device_s <= time.monotonic() - began


def test_a_worker_answers_clips_during_an_hour_and_is_free_once_that_is_cancelled(rig, clip):
    rig.worker("speech=pipeline", model=MODEL, option="num_beams=1", max_input_bytes=2**26)
    speech = rig.queue("speech")
    long = speech.submit(recording(3600))
    until(lambda: long.status() == "running")
    assert all("Thank you" in speech.submit(clip).result(60)["text"] for _ in range(2))
    assert long.cancel()
    until(lambda: rig.figures("speech").running == 0)


def test_a_file_that_is_too_large_is_told_how_to_compress(rig):
    rig.worker("speech=pipeline", model=MODEL, max_input_bytes=1000)
    with pytest.raises(TaskRejected, match=r"max_input_bytes is \d+; .*ffmpeg .* talk\.opus"):
        rig.queue("speech").submit(bytes(1001)).result(60)
