"""The requests of the generation benchmark, and transformers' two ways of serving them.

Both baselines run the stock model greedily, `batch_size` requests at a time, and stop
each request at its own `max_tokens` or at the end token.
"""

import random
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_TOKENS = 256

# Each word is one token of MODEL, as is each full stop, so lengths are known without loading it.
_PARTS = (
    ("the", "one", "every", "another"),
    ("old", "young", "tired", "quiet", "busy", "careful"),
    ("driver", "farmer", "teacher", "doctor", "student", "painter"),
    ("found", "carried", "sold", "opened", "painted", "lost"),
    ("a", "the", "that", "this"),
    ("small", "red", "heavy", "broken", "wooden", "strange"),
    ("box", "door", "basket", "map", "boat", "letter"),
)
WORDS = [".", *dict.fromkeys(word for choices in _PARTS for word in choices)]


class Setup(NamedTuple):
    model: str = MODEL
    device: str = "cpu"
    dtype: str = "float32"
    requests: int = 16
    batch_size: int = 8
    for_gpu: bool = False
    """Whether transformers' continuous batching is set up as suits a GPU."""
    cache_tokens: int = 131072
    """Enough for every request at once. Two workers and the baselines must share one device."""


def workload(count: int, shared_prefix: bool, seed: int = 0) -> list[dict[str, Any]]:
    """Prompts of 8 to 128 tokens and outputs of 6 to 48, the same for each seed.

    Lengths are log-uniform, as most real ones are short and a few long. With `shared_prefix`,
    the same PREFIX_TOKENS tokens go before each prompt.
    """
    rng = random.Random(seed)
    prefix = _story(rng, PREFIX_TOKENS)
    return [
        {
            "prompt": prefix * shared_prefix + _story(rng, round(8 * 16 ** rng.random())),
            "max_tokens": round(6 * 8 ** rng.random()),
        }
        for _ in range(count)
    ]


def _story(rng: random.Random, tokens: int) -> str:
    words: list[str] = []
    while len(words) < tokens:
        words += [f" {rng.choice(choices)}" for choices in _PARTS] + ["."]
    return "".join(words[:tokens])


class Baselines:
    def __init__(self, setup: Setup) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._batch_size = setup.batch_size
        self._for_gpu = setup.for_gpu
        self.tokenizer: Any = AutoTokenizer.from_pretrained(setup.model, padding_side="left")
        self.model: Any = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype)
        self.model.to(setup.device)

    def static(self, requests: list[dict[str, Any]]) -> list[str]:
        """Padded `generate()` in arrival order. A batch runs until its last request has ended."""
        size = self._batch_size
        batches = (requests[start : start + size] for start in range(0, len(requests), size))
        return [text for batch in batches for text in self._generate(batch)]

    def continuous(self, requests: list[dict[str, Any]]) -> list[str]:
        """The continuous batching behind `generate_batch`, with its prefix sharing on.

        `generate_batch` takes one output length for all, so this drives its manager directly.
        """
        from transformers import ContinuousBatchingConfig, GenerationConfig

        end = self.model.generation_config.eos_token_id
        # A CPU is faster with small pages and small steps. On a GPU the manager is kept,
        # cache and all, so that warming it up is not timed.
        sizes = (
            {"max_batch_tokens": 2048}
            if self._for_gpu
            else {"page_size": 16, "max_batch_tokens": 64}
        )
        with self.model.continuous_batching_context_manager(
            generation_config=GenerationConfig(do_sample=False, eos_token_id=end),  # type: ignore[no-untyped-call]
            continuous_batching_config=ContinuousBatchingConfig(
                num_blocks=512, max_requests_per_batch=self._batch_size, **sizes
            ),
            persistent_manager=self._for_gpu,
        ) as manager:
            ids = [
                manager.add_request(
                    self.tokenizer.encode(request["prompt"]),
                    max_new_tokens=request["max_tokens"],
                    eos_token_id=end,
                )
                for request in requests
            ]
            outputs: dict[str, list[int]] = {}
            while len(outputs) < len(ids):
                result = manager.get_result(timeout=1)
                if result is None and not manager.is_running():
                    raise RuntimeError("transformers' continuous batching stopped early")
                if result is not None and result.error:
                    raise RuntimeError(f"transformers' continuous batching failed: {result.error}")
                if result is not None and result.is_finished():
                    outputs[result.request_id] = result.generated_tokens
        return [self._decode(outputs[request_id]) for request_id in ids]

    def _generate(self, batch: list[dict[str, Any]]) -> list[str]:
        import torch

        prompts = [request["prompt"] for request in batch]
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.model.device)
        width = inputs["input_ids"].shape[1]
        limits = torch.tensor(
            [request["max_tokens"] for request in batch], device=self.model.device
        )
        with torch.inference_mode():
            rows = self.model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=int(limits.max()),
                stopping_criteria=[lambda ids, *_, **__: ids.shape[1] - width >= limits],
            )
        return [self._decode(row) for row in rows[:, width:].tolist()]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
