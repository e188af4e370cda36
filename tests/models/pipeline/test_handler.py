"""A batch gives each item what the pipeline gives it alone, on real and on tiny random models."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from PIL import Image

from jitney import testing
from jitney.models.pipeline import Pipeline, handler
from jitney.models.pipeline.outputs import with_images_as_png
from jitney.models.pipeline.sounds import read_sound
from jitney.worker.messages import Load
from jitney.worker.runtime.description import model_version
from support.media import image_file, speak, stripes, tone
from support.pipelines import assert_same, drop_weights, run, save_vision_model, save_wav2vec2
from support.programs import needs
from support.tiny_models import save_encoder

TEXTS = ["What a wonderful day in Paris.", "This is dreadful, said Angela Merkel of Siemens.", ""]
IMAGES = [stripes(), stripes(64, 40, 3), 255 - stripes()]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return save_encoder(folder, "bert", hf.AutoModelForSequenceClassification)


def test_real_text_classification():
    served = Pipeline(model="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    inputs = [*TEXTS, {"text": "Lovely.", "text_pair": "Truly."}]
    outputs, passes = run(served, inputs)
    assert ([one["label"] for one in outputs[:2]], passes) == (["POSITIVE", "NEGATIVE"], 1)
    assert_same(outputs, served._pipe(inputs))


def test_real_named_entities():
    served = Pipeline(model="dslim/bert-base-NER", aggregation_strategy="simple")
    outputs, passes = run(served, TEXTS)
    words = [[entity["word"] for entity in one] for one in outputs]
    assert (words, passes) == ([["Paris"], ["Angela Merkel", "Siemens"], []], 1)
    assert_same(outputs, served._pipe(TEXTS, aggregation_strategy="simple"))


def test_real_image_classification():
    served = Pipeline(model="microsoft/resnet-50", top_k=2)
    Path("cat.png").write_bytes(file := image_file(IMAGES[0]))
    inputs = [file, base64.b64encode(image_file(IMAGES[1])).decode(), "cat.png"]
    (*outputs, refused), passes = run(served, inputs)
    assert_same(outputs, served._pipe(list(map(Image.fromarray, IMAGES[:2])), top_k=2))
    assert (passes, refused.failure.code) == (1, "invalid_input")
    assert "not opened as a path or URL" in refused.failure.error


@needs("espeak-ng")
def test_real_speech_of_any_length():
    served = Pipeline(model="openai/whisper-tiny", num_beams=1, language="en")
    first, second = speak("Good morning, how are you?"), speak("Thank you very much.")
    parts = [read_sound(file, 16000, 9).samples for file in (first, second)]
    long = np.concatenate([parts[0], np.zeros(28 * 16000, "f4"), parts[1]])
    batches = []
    with served._pipe.model.get_encoder().register_forward_hook(
        lambda _, __, output: batches.append(len(output[0]))
    ):
        outputs, _ = run(served, [first, long, second])
    heard = [("morning" in one["text"], "very much" in one["text"]) for one in outputs]
    assert (heard, batches[0]) == ([(True, False), (True, True), (False, True)], 2)
    assert served.usage[0] == {"sound_ms": round(len(parts[0]) / 16)}


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"do_sample": False}], ids=str)
def test_a_text_is_marked_as_sampled_just_if_it_varies(tmp_path, options):
    folder = save_encoder(tmp_path, "gpt2", hf.AutoModelForCausalLM)
    served = Pipeline(model=folder, task="text-generation", max_new_tokens=8, **options)
    outputs, _ = run(served, ["a"] * 4)
    assert ("sampled" in served.usage[0]) == (len(set(map(str, outputs))) > 1)


@pytest.mark.parametrize(
    ("task", "head", "options", "passes"),
    [
        ("zero-shot-classification", "ForSequenceClassification", {"candidate_labels": ["x"]}, 1),
        ("fill-mask", "ForMaskedLM", {}, 1),
        ("feature-extraction", "", {}, 2),
        ("text-generation", "ForCausalLM", {"max_new_tokens": 2, "do_sample": False}, 4),
    ],
)
def test_other_tasks_on_text(tmp_path, task, head, options, passes):
    family = "gpt2" if task == "text-generation" else "bert"
    folder = save_encoder(tmp_path, family, getattr(hf, f"AutoModel{head}"))
    served, texts = Pipeline(model=folder, task=task, **options), ["a [MASK]", "[MASK] is late"]
    alone = [served._pipe(text, **options) for text in texts]
    assert_same(list(run(served, texts)), [alone, passes])
    assert_same(run(served, texts[:1])[0], alone[:1])


@pytest.mark.parametrize(
    ("task", "family", "tokeniser"),
    [
        ("text-classification", "gpt2", {"padding_side": "left"}),  # It shifts the positions.
        ("text-classification", "gpt2", {"pad_token": "[UNK]"}),  # The model knows another.
        ("text-classification", "fnet", {}),  # It has no attention mask.
        ("zero-shot-classification", "fnet", {}),
        ("token-classification", "bert", {"padding_side": "left"}),
        ("fill-mask", "convbert", {}),  # Its convolutions reach into the padding.
    ],
)
def test_texts_share_no_pass_where_the_model_would_read_the_padding(
    tmp_path, task, family, tokeniser
):
    heads = {"token-classification": "TokenClassification", "fill-mask": "MaskedLM"}
    head = getattr(hf, f"AutoModelFor{heads.get(task, 'SequenceClassification')}")
    folder = save_encoder(tmp_path, family, head)
    hf.BertTokenizer.from_pretrained(folder, **tokeniser).save_pretrained(folder)
    options = {"candidate_labels": ["x"]} if "zero-shot" in task else {}
    served, texts = Pipeline(model=folder, task=task, **options), ["a [MASK]", "[MASK] is late"]
    assert_same(run(served, texts)[0], [run(served, [text])[0][0] for text in texts])


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("image-feature-extraction", {}),
        ("object-detection", {"threshold": 0}),
        ("image-segmentation", {}),
        ("zero-shot-image-classification", {"candidate_labels": ["a bus", "rain"]}),
    ],
)
def test_other_tasks_on_images(tmp_path, task, parameters):
    save_vision_model(task, tmp_path)
    served = Pipeline(model=str(tmp_path), task=task if "feature" in task else None)
    outputs, passes = run(served, [{"inputs": one, "parameters": parameters} for one in IMAGES])
    alone = [served._pipe(Image.fromarray(one), **parameters) for one in IMAGES]
    assert_same(outputs, list(map(with_images_as_png, alone)))
    assert passes < 3
    if task == "image-segmentation":
        assert Image.open(io.BytesIO(outputs[0][0]["mask"])).size == (64, 48)


@pytest.mark.parametrize("head", ["ForCTC", "ForSequenceClassification"])
def test_sounds_of_unequal_length_share_no_pass_where_padding_would_be_heard(tmp_path, head):
    save_wav2vec2(tmp_path, head)
    served, sounds = Pipeline(model=str(tmp_path)), [tone(1), tone(0.3, hertz=90)]
    assert_same(list(run(served, sounds)), [[served._pipe(one) for one in sounds], 2])
    if head == "ForCTC":
        asked = {"return_timestamps": True, "return_language": True}
        [output], passes = run(served, [{"inputs": tone(31), "parameters": asked}])
        assert (output.keys(), passes) == ({"text", "chunks"}, 2)
        whole = served._pipe(tone(31), chunk_length_s=30, return_timestamps="word")
        assert output["text"] == whole["text"]


def test_parameters_belong_to_one_task_and_a_bad_input_fails_alone(classifier, monkeypatch):
    monkeypatch.setattr("jitney.base.logs.configure_logs", lambda *_: None)
    faults = {
        "send a text, or": ["a", "b"],
        "not dict": {"text": "a", "max_length": 9},
        "has no parameter language; it takes top_k": {
            "inputs": "a",
            "parameters": {"language": "en"},
        },
        "generate_kwargs: Extra inputs": {"inputs": "a", "parameters": {"generate_kwargs": {}}},
    }
    inputs = ["late", {"inputs": b"a", "parameters": {"top_k": None}}, *faults.values()]
    best, both, *failed = testing.run("pipeline", inputs, model=classifier, dtype="bfloat16")
    assert (best.keys(), len(both)) == ({"label", "score"}, 2)
    for message, error in zip(faults, failed, strict=True):
        assert (error.code, message in error.message) == ("invalid_input", True), error


def test_a_batch_runs_before_all_of_it_is_decoded_if_it_is_large(classifier, monkeypatch):
    monkeypatch.setattr(handler, "MAX_DECODED", 10)
    served, texts = Pipeline(model=classifier), ["the bus", "is late", "again"]
    assert_same(list(run(served, texts)), [served._pipe(texts), 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": ""}, "needs --model"),
        ({"model": "/no/such/folder"}, "cannot load the model"),
        ({"task": "image-text-to-text"}, "cannot be served; set --option task="),
        ({"task": "fill-mask"}, "lacks weights that this handler uses"),
        ({"dtype": "int8"}, "dtype int8 is for embed, rerank and generate"),
        ({"max_seconds": 0}, "max_seconds must be a whole number"),
        ({"task": "ner", "agregation": "simple"}, "agregation"),
    ],
)
def test_what_stops_the_start(classifier, options, message):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        Pipeline(**{"model": classifier} | options)


def test_missing_weights_in_the_encoder_of_a_speech_model_stop_the_start(tmp_path):
    config = hf.AutoConfig.from_pretrained(name := "openai/whisper-tiny")
    config.update({"d_model": 12, "encoder_layers": 1, "decoder_layers": 1})
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig.from_pretrained(name)
    model.save_pretrained(tmp_path)
    hf.AutoProcessor.from_pretrained(name).save_pretrained(tmp_path)
    drop_weights(tmp_path, "encoder.conv1.weight")
    with pytest.raises(ValueError, match=r"random: model\.encoder\.conv1\.weight;"):
        Pipeline(model=str(tmp_path), language="en")


def test_the_version_follows_the_options_that_change_outputs(classifier):
    def version(**options):
        load = Load("pipeline", "cpu", {"model": classifier} | options, 32, 2**20, "", "", "")
        return model_version(load, pytest.fail)

    assert version() == version(dtype="float16", max_pixels=9) != version(top_k=2)
