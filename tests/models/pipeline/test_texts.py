"""A text over the model's limit is refused, or truncated if the queue's options say so."""

import pytest
import transformers as hf

from jitney.models.pipeline import Pipeline, texts
from support.media import stripes
from support.pipelines import ask, assert_same, refusal, run, save_vision_model
from support.tiny_models import save_encoder

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HEADS = {
    "text-classification": "ForSequenceClassification",
    "zero-shot-classification": "ForSequenceClassification",
    "fill-mask": "ForMaskedLM",
    "feature-extraction": "",
    "text-generation": "ForCausalLM",
}
OPTIONS = {
    "zero-shot-classification": {"candidate_labels": ["x", "y z"], "hypothesis_template": "{}"},
    "text-generation": {"max_new_tokens": 3, "do_sample": False},
}
ROOM = dict.fromkeys(HEADS, 98) | {"zero-shot-classification": 95, "text-generation": 95}
"""The words that fit in the tiny models' 100 tokens."""


def tiny(folder, task, **options):
    family = "gpt2" if task == "text-generation" else "bert"
    model = save_encoder(folder, family, getattr(hf, f"AutoModel{HEADS[task]}"))
    return Pipeline(model=model, task=task, **OPTIONS.get(task, {}) | options)


def words(count):
    return " ".join(["[MASK]", *("abcdefg"[n % 7] for n in range(count - 1))])


@pytest.fixture(scope="module")
def sentiment():
    return Pipeline(model=SENTIMENT)


def test_a_long_text_is_refused_with_its_tokens_the_limit_and_the_option(sentiment):
    (long, short), _ = run(sentiment, ["good " * 600, "good"])
    assert refusal(long) == (
        "the text has 602 tokens, and the limit is 512; "
        "shorten it, or give the queue the option long_text=truncate"
    )
    assert (long.failure.error_type, short["label"]) == ("TextTooLong", "POSITIVE")


def test_both_texts_of_a_pair_count(sentiment):
    output = ask(sentiment, {"text": "good " * 300, "text_pair": "bad " * 300})
    assert "the pair of texts has 603 tokens" in refusal(output)


def test_only_the_start_of_a_huge_text_is_counted(sentiment):
    output = ask(sentiment, "good " * 3_000_000)
    assert "the text has over 13110 tokens" in refusal(output)


def test_a_huge_text_with_few_tokens_is_read(sentiment):
    assert ask(sentiment, " " * 100_000 + "dreadful")["label"] == "NEGATIVE"


def test_truncate_gives_the_librarys_answer_and_says_so():
    served, text = Pipeline(model=SENTIMENT, long_text="truncate"), "good " * 510 + "awful " * 600
    outputs, _ = run(served, [text, "good"])
    assert_same(outputs, served._pipe([text, "good"], truncation=True))
    assert served.usage == [{"truncated": 1}, {}]


@pytest.mark.parametrize("task", HEADS)
def test_every_task_takes_a_text_at_its_limit_and_refuses_one_more_token(tmp_path, task):
    (fits, over), _ = run(tiny(tmp_path, task), [words(ROOM[task]), words(ROOM[task] + 1)])
    assert not isinstance(fits, Exception)
    assert "long_text=truncate" in refusal(over)


@pytest.mark.parametrize("task", HEADS)
def test_every_task_can_truncate(tmp_path, task):
    served = tiny(tmp_path, task, long_text="truncate")
    (fits, over), _ = run(served, [words(ROOM[task]), words(700)])
    assert served.usage == [{}, {"truncated": 1}]
    if task == "text-generation":  # It keeps the end, and goes on from there.
        assert over[0]["generated_text"].startswith(words(700))
    elif task == "zero-shot-classification":
        assert_same(over, served._pipe(words(700), **OPTIONS[task]))
    else:
        assert_same(over, fits)


def test_max_length_lowers_the_limit(tmp_path):
    served = tiny(tmp_path, "text-classification", max_length=20)
    assert "21 tokens, and the limit is 20" in refusal(ask(served, words(19)))


def test_with_max_length_alone_a_text_is_continued_up_to_it(tmp_path):
    options = {"max_new_tokens": None, "max_length": 20, "return_tensors": True}
    [output] = ask(tiny(tmp_path, "text-generation", **options), words(4))
    assert len(output["generated_token_ids"]) == 20


def test_a_label_that_leaves_no_room_for_the_text_is_refused(tmp_path):
    served = tiny(tmp_path, "zero-shot-classification", long_text="truncate")
    assert "shorten the label" in refusal(ask(served, "a", candidate_labels=["x", "y " * 97]))


@pytest.mark.parametrize(
    ("text", "message"),
    [("[MASK] " + "a " * 200 + "[MASK]", "would cut off a [MASK]"), ("a", "has no [MASK]")],
)
def test_a_text_must_keep_its_masks(tmp_path, text, message):
    assert message in refusal(ask(tiny(tmp_path, "fill-mask", long_text="truncate"), text))


def test_a_long_label_for_an_image_is_refused(tmp_path):
    served = Pipeline(model=save_vision_model("zero-shot-image-classification", tmp_path))
    output = ask(served, stripes(), candidate_labels=["x", "y " * 90])
    assert "tokens, and the limit is 77" in refusal(output)


def test_a_long_label_for_an_image_can_be_truncated(tmp_path):
    model = save_vision_model("zero-shot-image-classification", tmp_path)
    served = Pipeline(model=model, long_text="truncate")
    first, second = ask(served, stripes(), candidate_labels=["y " * 90 + "a", "y " * 90 + "b"])
    assert (first["score"], second["score"]) == pytest.approx((0.5, 0.5))
    assert served.usage == [{"truncated": 1}]


@pytest.fixture
def roberta(tmp_path):
    """Its 66 positions begin after the padding token's 0, and its tokeniser has no limit."""
    head = hf.AutoModelForSequenceClassification
    folder = save_encoder(tmp_path, "roberta", head, max_position_embeddings=66)
    hf.BertTokenizer.from_pretrained(folder, model_max_length=None).save_pretrained(folder)
    return folder


def test_the_limit_comes_from_the_position_table_too(roberta):
    (fits, over), _ = run(Pipeline(model=roberta), [words(63), words(64)])
    assert "label" in fits
    assert "66 tokens, and the limit is 65" in refusal(over)


def test_a_limit_that_is_too_high_stops_the_start(roberta, monkeypatch):
    monkeypatch.setattr(texts, "position_limit", lambda _: 66)
    with pytest.raises(ValueError, match=r"fails on a text of 66 tokens.*max_length"):
        Pipeline(model=roberta)
