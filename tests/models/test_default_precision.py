"""On a GPU, `embed` and `rerank` run in float16, unless they are told otherwise or it is wrong."""

import pytest
import torch
import transformers as hf
from structlog.testing import capture_logs

from jitney.models import loading
from jitney.models.embed import Embed
from jitney.models.rerank import Rerank
from support.tiny_models import save_encoder

pytestmark = pytest.mark.parametrize("handler", [Embed, Rerank])


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def load(request, handler, tmp_path, monkeypatch):
    """Loads a small BERT after `change`, and returns the log. A CPU is taken for a GPU."""
    monkeypatch.setattr(loading, "prefers_float32", lambda _: False)

    def logs_of(change=lambda _: None, stored=torch.float32, **options):
        head = hf.AutoModelForSequenceClassification
        save_encoder(tmp_path, "bert", head, num_labels=1)
        model = head.from_pretrained(tmp_path, dtype=stored).requires_grad_(False)
        change(model.bert.embeddings)
        model.save_pretrained(tmp_path)
        with capture_logs() as logs:
            handler(request.param, str(tmp_path), cuda_graphs=False, **options)
        return {event["event"].removeprefix(handler.__name__.lower()): event for event in logs}

    return logs_of


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_the_default_is_float16(load, stored):
    assert load(stored=stored)["_path_chosen"]["dtype"] == "float16"


def test_a_dtype_that_is_given_stands(load):
    assert load(dtype="float32")["_path_chosen"]["dtype"] == "float32"


def overflow(embeddings):
    embeddings.word_embeddings.weight.mul_(1e6)


def lose_digits(embeddings):
    """The norm takes this offset away again, but float16 keeps few digits beside it."""
    embeddings.word_embeddings.weight.add_(2000)


@pytest.mark.parametrize(("change", "reason"), [(overflow, "overflows"), (lose_digits, "moves")])
def test_a_model_that_is_wrong_in_float16_keeps_its_own_dtype(load, change, reason):
    logs = load(change)
    assert logs["_path_chosen"]["dtype"] == "float32"
    assert reason in logs["float16_skipped"]["reason"]
