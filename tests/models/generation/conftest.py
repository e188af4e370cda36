"""Tiny random models with one token a byte, and a driver that stands in for the worker."""

from collections import defaultdict
from itertools import count

import pytest
import torch

from jitney.base.engine import EngineTask
from jitney.base.values import codec
from jitney.config.settings import QueueSettings
from jitney.models.generation import load_engine
from support import tiny_models
from support.tiny_models import save_language_model

WINDOWED = {
    "head_dim": 8,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
}
EXTRAS = {
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 20},
    "gemma3_text": WINDOWED,
    "gemma2": WINDOWED,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "recurrent_gemma": {
        "num_hidden_layers": 3,
        "attention_window_size": 20,
        "tie_word_embeddings": False,
        "w_init_variance_scale": 4.0,
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.results, self.chunks, self.reports = {}, defaultdict(list), []
        self._keys = count()

    def add(self, value, **fields):
        task = EngineTask(next(self._keys), codec.encode(value), **fields)
        self.engine.add([task])
        return task.key

    def step(self):
        report = self.engine.step()
        self.reports.append(report)
        assert len({chunk.key for chunk in report.chunks}) == len(report.chunks)
        for chunk in report.chunks:
            assert chunk.key not in self.results
            self.chunks[chunk.key].append(chunk)
        outputs = [(key, codec.decode(data)) for key, data in report.outputs.items()]
        for key, result in [*outputs, *report.failures.items()]:
            assert key not in self.results
            self.results[key] = result
        return report

    def finish(self):
        while self.engine.busy:
            self.step()
        return self.results

    def run(self, values, **fields):
        keys = [self.add(value, **fields) for value in values]
        self.finish()
        return [self.results[key] for key in keys]

    def texts(self, key):
        return [codec.decode(chunk.data) for chunk in self.chunks[key]]

    def tokens(self, values):
        """The token ids of each output, which only the runner sees."""
        runner, seen = self.engine.runner, []
        add = runner.add
        runner.add = lambda completion: seen.append(completion) or add(completion)
        try:
            results = self.run(values)
        finally:
            del runner.add
        assert all(isinstance(result, dict) for result in results), results
        return [completion.output for completion in seen]


@pytest.fixture(scope="session")
def byte_tokenizer():
    return tiny_models.byte_tokenizer()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random model of a family."""
    folders = {}

    def folder(family, **extras):
        name = family, str(extras)
        if name not in folders:
            config = EXTRAS.get(family, {}) | extras
            folders[name] = save_language_model(tmp_path_factory.mktemp(family), family, **config)
        return folders[name]

    return folder


@pytest.fixture(scope="session")
def drive():
    return Driver


@pytest.fixture(scope="session")
def serve():
    def driver(model, device="cpu", **settings):
        return Driver(load_engine(QueueSettings(model=model, **settings), device))

    return driver


@pytest.fixture(scope="session")
def greedy():
    """What transformers' `generate()` gives for each request, alone."""

    def tokens(model, tokenizer, requests):
        outputs = []
        for request in requests:
            if "messages" in request:
                inputs = tokenizer.apply_chat_template(
                    request["messages"], add_generation_prompt=True, return_tensors="pt"
                )
            else:
                inputs = tokenizer(request["prompt"], return_tensors="pt")
            ids = inputs["input_ids"].to(model.device)
            row = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=request["max_tokens"],
            )[0]
            outputs.append(row[ids.shape[1] :].tolist())
        return outputs

    return tokens
