"""whisper-tiny writes what was said, at the time when it was said, and nothing else."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from jitney.models.pipeline import Pipeline
from jitney.models.pipeline.requests import Request
from jitney.models.pipeline.whisper import _without_loop
from jitney.models.precision import Overflow
from support.media import hiss, sound_file, spoken, tone
from support.pipelines import ask, refusal, run
from support.programs import needs

pytestmark = needs("espeak-ng")

MODEL = "openai/whisper-tiny"
GREETING, THANKS = "Good morning, how are you?", "Thank you very much."


@pytest.fixture(scope="module")
def greedy():
    return Pipeline(model=MODEL, num_beams=1)


@pytest.mark.parametrize("level", [0, 1e-3])
@pytest.mark.parametrize(
    "parameters", [{}, {"language": "fr"}, {"prompt": "Thanks.", "temperature": 0.8}], ids=str
)
def test_silence_gives_an_empty_text_without_a_pass(greedy, level, parameters):
    request = {"inputs": hiss(5, level), "parameters": parameters}
    assert run(greedy, [request]) == ([{"text": ""}], 0)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_transcript_with_a_temperature_is_marked_as_sampled(greedy, temperature):
    run(greedy, [{"inputs": hiss(1, 0), "parameters": {"temperature": temperature}}])
    assert ("sampled" in greedy.usage[0]) == bool(temperature)


@pytest.mark.parametrize(("kind", "beams"), [("clicks", 1), ("beeps", 2)])
def test_a_sound_that_is_not_speech_gives_an_empty_text_soon(greedy, monkeypatch, kind, beams):
    monkeypatch.setitem(greedy._defaults, "num_beams", beams)
    sound = hiss(5, 1e-3)
    sound += tone(5) * (tone(5, hertz=1) > 0) if kind == "beeps" else np.arange(80000) % 17000 == 0
    [output], passes = run(greedy, [{"inputs": sound, "parameters": {"language": "fr"}}])
    assert output == {"text": ""}
    assert passes < 100


@pytest.mark.parametrize("gain", [1e-2, 2e-4])
def test_quiet_speech_is_transcribed(greedy, gain):
    text = ask(greedy, spoken(GREETING) * gain, language="en")["text"]
    assert "Good morning" in text
    assert "are you" in text


def test_silent_minutes_add_no_words_and_shift_no_times(greedy):
    sound = hiss(140, 1e-3)
    for second, words in ((35, GREETING), (110, THANKS)):
        speech = spoken(words)
        sound[16000 * second :][: len(speech)] += speech
    output = ask(greedy, sound, return_language=True)
    assert "".join(filter(str.isalpha, output["text"].lower())) == (
        "goodmorninghowareyouthankyouverymuch"
    )
    first, *_, last = output["chunks"]
    assert (first["timestamp"][0], last["timestamp"][1]) == pytest.approx((35, 111.5), abs=1.5)
    assert {chunk["language"] for chunk in output["chunks"]} == {"english"}


def test_a_step_reads_one_window_of_an_hour(greedy):
    sound = np.resize(np.concatenate([spoken(GREETING), hiss(1, 0)]), 3600 * 16000)
    steps, encoded = greedy.steps([Request(inputs=sound)]), []
    encoder = greedy._pipe.model.get_encoder()
    with encoder.conv1.register_forward_hook(lambda _, inputs, __: encoded.append(len(inputs[0]))):
        next(steps)  # It decodes.
        next(steps)
    steps.close()
    assert (encoded[0], len(encoded) < 4) == (1, True)  # Whisper may go on from a window's middle.


def test_words_have_their_times_in_the_whole_sound(greedy):
    sound = np.concatenate([hiss(40, 0), spoken(THANKS)])
    chunks = ask(greedy, sound, language="en", return_timestamps="word")["chunks"]
    assert [chunk["text"] for chunk in chunks[:3]] == [" Thank", " you", " very"]
    assert 40 < chunks[2]["timestamp"][0] < 41.5


def test_a_phrase_that_is_really_repeated_is_kept_each_time(greedy):
    sound = np.tile(np.concatenate([spoken(f"{GREETING} {THANKS}"), hiss(0.3, 0)]), 6)
    assert ask(greedy, sound, language="en")["text"].count("very much") == 6


def test_a_loop_is_stopped_and_its_phrase_kept_once(greedy):
    phrase = greedy._pipe.tokenizer.encode(" Good morning.", add_special_tokens=False)

    def loop(_, __, keywords, output):
        if keywords.get("use_cache"):  # A step of generating, not the test for speech.
            last = int(keywords["decoder_input_ids"][0, -1])
            following = dict(pairwise(phrase)).get(last, phrase[0])
            output.logits[:, -1, following] = 1e3

    with greedy._pipe.model.register_forward_hook(loop, with_kwargs=True):
        [output], passes = run(
            greedy, [{"inputs": spoken(GREETING), "parameters": {"language": "en"}}]
        )
    assert output == {"text": " Good morning."}
    assert passes < 70


@pytest.mark.parametrize("start", [" It costs 1000 euros.", " Well... see www.example.com."])
def test_the_words_before_a_loop_are_kept(start):
    assert _without_loop(start + " Thanks." * 20 + " Tha") == start + " Thanks."


def test_a_window_with_more_words_than_max_new_tokens_is_not_cut_off():
    served = Pipeline(model=MODEL, num_beams=1, language="en", max_new_tokens=12)
    sound = np.concatenate([spoken(GREETING), hiss(0.5, 0), spoken(THANKS), hiss(0.5, 0)])
    text = ask(served, sound)["text"]
    assert "Good morning" in text
    assert "very much" in text


def test_each_sound_of_a_pass_gets_its_own_language(greedy):
    french = spoken("Bonjour, je voudrais un café s'il vous plaît. Merci beaucoup.", "fr")
    asked = [
        {"inputs": one, "parameters": {"return_language": True}}
        for one in (spoken(GREETING), french)
    ]
    outputs, _ = run(greedy, asked)
    assert [output["chunks"][0]["language"] for output in outputs] == ["english", "french"]


def test_the_language_and_task_that_a_checkpoint_forces_are_kept(greedy, monkeypatch):
    config, seen = greedy._pipe.model.generation_config, []
    forced = [config.lang_to_id["<|de|>"], config.task_to_id["translate"]]
    monkeypatch.setattr(config, "forced_decoder_ids", list(enumerate(forced, 1)), raising=False)
    with greedy._pipe.model.get_decoder().embed_tokens.register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0][0].tolist())
    ):
        ask(greedy, spoken(THANKS))
    assert seen[1][1:3] == forced


@pytest.mark.parametrize("timestamps", [False, True])
def test_a_window_is_encoded_once(greedy, timestamps):
    passes = []
    with greedy._pipe.model.get_encoder().conv1.register_forward_hook(lambda *_: passes.append(1)):
        ask(greedy, spoken(THANKS), return_timestamps=timestamps)
    assert len(passes) == 1


def test_a_damaged_mp3_with_zeros_after_its_end_is_transcribed(greedy):
    sound = np.concatenate([spoken(GREETING), hiss(1, 0), spoken(THANKS)])
    file = bytearray(sound_file(sound, "mp3", "libmp3lame"))
    file[len(file) * 55 // 100 : len(file) * 55 // 100 + 120] = b"\x55" * 120
    text = ask(greedy, bytes(file) + bytes(50_000), language="en")["text"]
    assert "Good morning" in text
    assert "very much" in text


def test_a_long_prompt_is_refused(greedy):
    output = ask(greedy, spoken(THANKS), prompt="taxi " * 224)
    assert "the prompt has 224 tokens, and the limit is 223" in refusal(output)


def test_truncate_keeps_the_end_of_a_long_prompt():
    served, seen = Pipeline(model=MODEL, num_beams=1, long_text="truncate"), []
    with served._pipe.model.get_decoder().embed_tokens.register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0][0])
    ):
        ask(served, spoken(THANKS), prompt="A bus came. " * 80 + "Goodbye.", language="en")
    prompt = max(seen, key=len)[1:-4]
    assert (len(prompt), served.usage[0]["truncated"]) == (223, 1)
    assert served._pipe.tokenizer.decode(prompt).endswith("Goodbye.")


def test_a_model_for_english_alone_refuses_another_language(greedy, monkeypatch):
    monkeypatch.setattr(greedy._pipe.model.generation_config, "is_multilingual", False)
    assert "knows no language 'fr'" in refusal(ask(greedy, tone(1), language="fr"))


def test_an_overflow_in_the_encoder_is_not_taken_for_silence(greedy):
    with greedy._pipe.model.get_encoder().conv1.register_forward_hook(
        lambda *call: call[2] * torch.inf
    ):
        assert isinstance(ask(greedy, spoken(THANKS)), Overflow)
