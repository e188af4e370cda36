"""A tiny random Mistral 3, which is saved as a model of images and text, serves text."""

import json

import pytest
import torch
from structlog.testing import capture_logs
from transformers import Mistral3Config, Mistral3ForConditionalGeneration

from support.reasoning_model import TURNS
from support.tiny_models import SIZES, byte_tokenizer

# Ministral 3 scales its queries by position, from a place past the end of the probe texts.
ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "llama_4_scaling_beta": 2.0}
ROPE |= {"original_max_position_embeddings": 32}
REQUESTS = [
    {"prompt": "Go on and on. " * 3, "max_tokens": 30},
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30},
]


@pytest.mark.parametrize(
    "text",
    [{"model_type": "mistral"}, {"model_type": "ministral3", "rope_parameters": ROPE}],
    ids=["mistral_small", "ministral"],
)
def test_mistral3_gives_the_tokens_of_generate(tmp_path, serve, greedy, text):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = Mistral3Config(
        text_config=SIZES | text | {"head_dim": 8}, vision_config=vision, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model, tokenizer = Mistral3ForConditionalGeneration(config).eval(), byte_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TURNS}))
    (tmp_path / "processor_config.json").write_text('{"processor_class": "PixtralProcessor"}')
    tokenizer.chat_template = TURNS

    with capture_logs() as logs:
        driver = serve(str(tmp_path))
    assert logs[-1]["path"] == "paged"
    assert driver.tokens(REQUESTS) == greedy(model, tokenizer, REQUESTS)
