"""An input on which the model overflows in float16 fails, and its batch mates do not."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

from jitney.models.embed import Embed
from jitney.models.embed.handler import Request

TEXTS = ["The bus is late.", "The bus is late ^ again.", "A shared taxi."]


def overflowing(folder, source):
    """No probe text has the token ^, whose embedding is too large for float16."""
    model = SentenceTransformer(source, device="cpu")
    table = model.transformers_model.get_input_embeddings().weight
    with torch.no_grad():
        table[model.tokenizer.convert_tokens_to_ids("^"), 0] = 1e6
    model.save(str(folder), create_model_card=False)
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "mode"), [("mpnet", "mean"), *(("bert", mode) for mode in Pooling.POOLING_MODES)]
)
def test_an_input_that_overflows_fails_alone(tiny, tmp_path, kind, mode):
    folder = overflowing(tmp_path, tiny(kind, after=[Pooling(32, mode), Normalize()]))
    before, failed, after = Embed(model=folder, dtype="float16")(TEXTS)
    assert failed.failure.error == (
        "the model overflows in float16 on this input; set dtype to bfloat16 or float32"
    )
    expected = SentenceTransformer(folder).encode(TEXTS[::2])
    np.testing.assert_allclose([before, after], expected, atol=0.01)


def test_one_part_that_overflows_fails_its_text(tiny, tmp_path):
    embed = Embed(model=overflowing(tmp_path, tiny()), dtype="float16")
    [failed] = embed([Request(text=TEXTS[0] * 200 + "^", long_text="split")])
    assert failed.failure.error_type == "Overflow"
