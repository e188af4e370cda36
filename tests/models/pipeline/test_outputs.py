"""No NaN or infinity is returned as a success, or hidden behind an empty answer."""

import math

import numpy as np
import pytest
import transformers as hf

from jitney.models.pipeline import Pipeline
from jitney.models.pipeline.outputs import is_finite
from jitney.models.precision import Overflow
from support.pipelines import assert_same, run
from support.tiny_models import save_encoder


@pytest.mark.parametrize(
    ("task", "head", "options"),
    [
        ("text-classification", "ForSequenceClassification", {}),
        ("token-classification", "ForTokenClassification", {"ignore_labels": ["LABEL_0"]}),
        ("zero-shot-classification", "ForSequenceClassification", {"candidate_labels": ["a"]}),
        ("fill-mask", "ForMaskedLM", {}),
        ("feature-extraction", "", {}),
    ],
)
def test_an_input_that_overflows_fails_alone(tmp_path, task, head, options):
    kind = getattr(hf, f"AutoModel{head}")
    model = kind.from_pretrained(save_encoder(tmp_path, "bert", kind, tie_word_embeddings=False))
    seven = hf.AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids("7")
    model.get_input_embeddings().weight.data[seven] = 1e5  # The largest float16 is 65504.
    model.save_pretrained(tmp_path)
    served = Pipeline(model=str(tmp_path), task=task, dtype="float16", **options)
    (first, bad, last), _ = run(served, ["a [MASK]", "7 [MASK]", "b [MASK]"])
    assert isinstance(bad, Overflow)
    assert_same([first, last], [run(served, [text])[0][0] for text in ("a [MASK]", "b [MASK]")])


@pytest.mark.parametrize(
    "output", [[[0.0, -math.inf]], [{"score": np.float32("nan")}], {"timestamp": (math.nan, None)}]
)
def test_a_bad_number_is_found_anywhere_in_an_output(output):
    assert not is_finite(output)
