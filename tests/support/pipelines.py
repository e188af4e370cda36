"""Runs the `pipeline` handler in this process, and makes tiny random models for its tasks."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from jitney.models.pipeline.requests import Request
from support.tiny_models import save_encoder

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}
SMALL = {"height": 32, "width": 32}


def run(served, inputs):
    """The outputs, and the number of forward passes."""
    passes = []
    with served._pipe.model.register_forward_pre_hook(lambda *_: passes.append(1)):
        return served([Request.model_validate(one) for one in inputs]), len(passes)


def assert_same(output, expected):
    if isinstance(expected, dict):
        assert output.keys() == expected.keys()
        output, expected = [output[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(output, expected, strict=True):
            assert_same(*pair)
    else:
        assert output == pytest.approx(expected, abs=1e-4)


def drop_weights(folder, part):
    file = Path(folder, "model.safetensors")
    weights = {name: one.clone() for name, one in load_file(file).items() if part not in name}
    save_file(weights, file, {"format": "pt"})


def ask(served, inputs, **parameters):
    """The output for one item."""
    return run(served, [{"inputs": inputs, "parameters": parameters}])[0][0]


def refusal(output):
    """The message of an output that must be a refusal of its input."""
    assert output.failure.code == "invalid_input"
    return output.failure.error


def save_vision_model(task, folder):
    torch.manual_seed(0)
    for part in _vision_model(task, folder):
        part.save_pretrained(folder)
    return str(folder)


def _vision_model(task, folder):
    sizes = SIZES | {"image_size": 32, "patch_size": 8}
    if task == "image-feature-extraction":
        return hf.ViTModel(hf.ViTConfig(**sizes)), hf.ViTImageProcessorPil(size=SMALL)
    if task == "object-detection":
        config = hf.YolosConfig(**sizes | {"image_size": [32, 32]}, num_detection_tokens=3)
        size = {"shortest_edge": 32, "longest_edge": 64}
        return hf.YolosForObjectDetection(config), hf.YolosImageProcessorPil(size=size)
    if task == "image-segmentation":
        config = hf.SegformerConfig(depths=[1] * 4, hidden_sizes=[40] * 4, decoder_hidden_size=8)
        return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessorPil(
            size=SMALL
        )
    save_encoder(folder, "bert", hf.AutoModel)
    config = hf.CLIPConfig(text_config=SIZES | {"eos_token_id": 3}, vision_config=SIZES)
    return hf.CLIPModel(config), hf.CLIPImageProcessorPil()


def save_wav2vec2(folder, head):
    sizes = {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "vocab_size": 6}
    getattr(hf, f"Wav2Vec2{head}")(hf.Wav2Vec2Config(**SIZES | sizes)).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "|", "a"]
    Path(folder, "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
    hf.Wav2Vec2CTCTokenizer(f"{folder}/vocab.json").save_pretrained(folder)
    return str(folder)
