"""Every option and parameter is applied, or refused with its name."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from jitney.models.pipeline import Pipeline
from support.media import hiss, stripes, tone
from support.pipelines import SIZES, ask, drop_weights, refusal, save_vision_model, save_wav2vec2
from support.tiny_models import save_encoder

FEATURES = "image-feature-extraction"


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("text-classification", {"long_text": "split"}, "long_text=split is for embed"),
        ("text-classification", {"long_media": "truncate"}, "cuts no image or sound"),
        ("text-classification", {"long_text": "cut"}, "long_text must be refuse or truncate"),
        ("text-classification", {"topk": 2}, "no option topk .* top_k, function_to_apply"),
        ("text-classification", {"truncation": True}, "truncation cannot be used; set long_text"),
        ("text-classification", {"batch_size": 2}, "batch_size cannot be used"),
        ("zero-shot-classification", {"multilabel": True}, "no option multilabel"),
        ("feature-extraction", {"pool": True}, "no option pool"),
        ("token-classification", {"long_text": "truncate"}, "reads the whole text"),
        ("token-classification", {"stride": 98}, "stride must be a whole number from 0 to 97"),
        ("image-classification", {"long_text": "truncate"}, "reads no text"),
    ],
)
def test_an_option_that_would_have_no_effect_stops_the_start(tmp_path, task, options, message):
    model = save_encoder(tmp_path, "bert", hf.AutoModelForSequenceClassification)
    with pytest.raises(ValueError, match=message):
        Pipeline(model=model, task=task, **options)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_vision_model("zero-shot-image-classification", tmp_path_factory.mktemp("clip"))


def test_clip_gives_the_vector_that_it_compares_with_a_texts(clip):
    pixels = hf.CLIPImageProcessorPil()(Image.fromarray(stripes()), return_tensors="pt")
    both = hf.CLIPModel.from_pretrained(clip)(input_ids=torch.tensor([[2, 3]]), **pixels)
    vector = np.array(ask(Pipeline(model=clip, task=FEATURES), stripes()))
    np.testing.assert_allclose(
        vector / np.linalg.norm(vector), both.image_embeds.detach(), atol=1e-5
    )


def test_labels_in_one_text_are_split_at_commas(clip):
    output = ask(Pipeline(model=clip, candidate_labels="a bus, rain"), stripes())
    assert {one["label"] for one in output} == {"a bus", "rain"}


def test_pool_gives_the_poolers_vector(tmp_path):
    model = save_vision_model(FEATURES, tmp_path)
    expected = hf.pipeline(FEATURES, model)(Image.fromarray(stripes()), pool=True)
    np.testing.assert_allclose(
        ask(Pipeline(model=model, task=FEATURES, pool=True), stripes()), expected
    )


def test_pool_stops_the_start_if_the_checkpoint_has_no_pooler(tmp_path):
    drop_weights(model := save_vision_model(FEATURES, tmp_path), "pooler")
    with pytest.raises(ValueError, match="would be random: pooler"):
        Pipeline(model=model, task=FEATURES, pool=True)


def test_a_null_top_k_gives_every_label_of_an_image():
    assert len(ask(Pipeline(model="microsoft/resnet-50"), stripes(), top_k=None)) == 1000


@pytest.mark.parametrize("top_k", [None, 10**6])
def test_fill_mask_refuses_a_top_k_that_it_cannot_give(tmp_path, top_k):
    served = Pipeline(model=save_encoder(tmp_path, "bert", hf.AutoModelForMaskedLM))
    assert "top_k must be a number from 1 to" in refusal(ask(served, "[MASK]", top_k=top_k))


def test_semantic_segmentation_refuses_a_threshold(tmp_path):
    served = Pipeline(model=save_vision_model("image-segmentation", tmp_path))
    assert "no parameter threshold" in refusal(ask(served, stripes(), threshold=0.2))


@pytest.mark.parametrize(
    "hint", [{"language": "fr"}, {"prompt": "a"}, {"temperature": 0.5}], ids=str
)
def test_another_speech_model_refuses_whispers_hints(tmp_path, hint):
    served = Pipeline(model=save_wav2vec2(tmp_path, "ForCTC"))
    assert f"cannot use {min(hint)}" in refusal(ask(served, tone(1), **hint))


def test_another_speech_model_takes_only_the_language_that_its_queue_names(tmp_path):
    served = Pipeline(model=save_wav2vec2(tmp_path, "ForCTC"), language="en")
    assert ask(served, tone(1), language="en")["text"] == ask(served, tone(1))["text"]
    assert "cannot use language 'fr'" in refusal(ask(served, tone(1), language="fr"))


def test_a_ctc_model_refuses_an_option_for_generating(tmp_path):
    with pytest.raises(ValueError, match="no option num_beams"):
        Pipeline(model=save_wav2vec2(tmp_path, "ForCTC"), num_beams=2)


def save_ast(folder):
    """A classifier that hears one second."""
    hf.ASTForAudioClassification(hf.ASTConfig(**SIZES, max_length=100)).save_pretrained(folder)
    hf.ASTFeatureExtractor(max_length=100).save_pretrained(folder)
    return str(folder)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_long_media_truncate_classifies_the_start_of_a_sound(tmp_path):
    served = Pipeline(model=save_ast(tmp_path), long_media="truncate")
    output = ask(served, np.concatenate([tone(1.5), hiss(1.5, 0.1)]))
    assert served.usage == [{"sound_ms": 3000, "truncated": 1}]
    assert output == ask(served, tone(1.015))


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_classifier_refuses_a_sound_whose_end_it_would_not_hear(tmp_path):
    served = Pipeline(model=save_ast(tmp_path))
    assert len(ask(served, tone(1))) == 2
    assert "2.00 s long, and the model hears only 1.01 s" in refusal(ask(served, tone(2)))


def test_a_model_that_generates_its_transcript_reads_a_long_sound_in_windows(tmp_path):
    save_wav2vec2(tmp_path, "ForCTC")  # for its tokeniser and its feature extractor
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 6}
    sizes |= {f"{part}_num_hidden_layers": 1 for part in ("encoder", "decoder")}
    sizes |= {f"{part}_num_attention_heads": 2 for part in ("encoder", "decoder")}
    hf.MoonshineForConditionalGeneration(hf.MoonshineConfig(**sizes)).save_pretrained(tmp_path)
    served, lengths = Pipeline(model=str(tmp_path), max_new_tokens=2), []
    with served._pipe.model.get_encoder().conv1.register_forward_pre_hook(
        lambda _, given: lengths.append(given[0].shape[-1])
    ):
        output = ask(served, tone(40) * (tone(40, hertz=1) > 0) + hiss(40, 1e-3))
    assert (output.keys(), len(lengths), sum(lengths)) == ({"text"}, 2, 40 * 16000)
