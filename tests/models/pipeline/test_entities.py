"""Token classification reads the whole text, and a window's edge leaves no mark."""

import re

import pytest
import transformers as hf

from jitney.models.pipeline import Pipeline
from support.pipelines import ask, assert_same, refusal, run
from support.tiny_models import save_encoder

MODEL = "dslim/bert-base-NER"
FILLER = "The meeting went on, and nobody said much about the budget. "
STRATEGIES = ["none", "simple", "first", "average", "max"]


def spans(text, entities):
    return [text[one["start"] : one["end"]] for one in entities]


def test_a_name_after_token_512_is_found():
    text = f"Ada Lovelace spoke first. {FILLER * 42}Then Angela Merkel flew to Paris."
    entities = ask(Pipeline(model=MODEL, aggregation_strategy="first"), text)
    assert spans(text, entities) == ["Ada Lovelace", "Angela Merkel", "Paris"]


def test_no_name_is_broken_or_doubled_at_the_edge_of_a_window():
    names = ["Angela Merkel", "John Fitzgerald Kennedy", "Arnold Schwarzenegger"] * 4
    text = " ".join(f"Then we {'all ' * (n % 3)}met {name} there." for n, name in enumerate(names))
    served = Pipeline(model=MODEL, aggregation_strategy="first", max_length=32, stride=12)
    [entities], passes = run(served, [text])
    assert passes > 4
    assert [(one["start"], one["end"]) for one in entities] == [
        found.span() for found in re.finditer("|".join(names), text)
    ]


@pytest.fixture(scope="module")
def contextless(tmp_path_factory):
    """A model that labels each token by itself, so that windows can change nothing at all."""
    folder = tmp_path_factory.mktemp("entities")
    labels = dict(enumerate(["O", "B-PER", "I-PER", "I-LOC"]))
    head = hf.AutoModelForTokenClassification
    ids = {label: number for number, label in labels.items()}
    save_encoder(folder, "bert", head, num_hidden_layers=0, id2label=labels, label2id=ids)
    model = head.from_pretrained(folder)
    model.bert.embeddings.position_embeddings.weight.data.zero_()
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("stride", [{}, {"stride": 0}, {"stride": 13}], ids=str)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_windows_give_what_the_library_gives_in_one_pass(contextless, strategy, stride):
    text = "Zoë's taxi, no. 42, left 東京 with\nfourteen passengers and a very long queue behind"
    texts = [text[:end] for end in (0, 9, 17, 19, 20, 21, 22, 23, 40, 41, len(text))]
    expected = hf.pipeline("ner", contextless, aggregation_strategy=strategy)(texts)
    served = Pipeline(model=contextless, aggregation_strategy=strategy, max_length=16, **stride)
    assert len(expected[-1]) > 3
    assert_same(run(served, texts)[0], expected)


def test_a_pass_holds_no_more_windows_than_the_batch_has_texts(contextless):
    served, shapes = Pipeline(model=contextless), set()
    with served._pipe.model.register_forward_hook(lambda _, __, out: shapes.add(out[0].shape[:2])):
        run(served, ["a " * 1000] * 2)
    assert max(shapes) == (2, 100)


def test_a_text_past_the_bound_in_characters_is_refused(contextless):
    output = ask(Pipeline(model=contextless), "a" * 1_000_001)
    assert "1000001 characters, and the limit is 1000000" in refusal(output)
