"""The self-tests at load. A model takes a fast path only after matching its own plain forward.

Several families accept a replaced attention and are then silently wrong.
"""

from typing import Any

import torch
from torch import Tensor

from ...base.devices import raise_if_poisoned
from ...scheduler.generation import BlockCache, Sequence, StepPolicy, StepScheduler
from .attention import IMPLEMENTATION, PagedPass
from .checkpoint import Checkpoint
from .layout import Layout
from .pool import Pool

_TEXT = "The first rider has waited long enough, so the driver pulls out into the rain. " * 2
_BLOCKS, _BLOCK_SIZE, _BUDGET, _DECODES = 32, 4, 16, 2


class Probe:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = checkpoint.model
        self._context = checkpoint.context
        tokens = checkpoint.tokenizer.encode(_TEXT)[: min(24, checkpoint.context - 1)]
        self._texts = [tokens[::-2], tokens]
        self._expected = [
            self._model(input_ids=self._tensor([text]), use_cache=False).logits[0]
            for text in self._texts
        ]

    def switch_to_paged(self, batched: bool) -> Pool:
        """Take over the model's attention and return the pool that the test used, or raise."""
        if not self._model.is_backend_compatible():
            name = type(self._model).__name__
            raise NotImplementedError(f"{name} does not let its attention be replaced")
        own = self._model.config._attn_implementation
        self._model.set_attn_implementation(IMPLEMENTATION)
        try:
            return self._run_paged(batched)
        except Exception:
            self._model.set_attn_implementation(own)
            raise

    def still_right(self, batched: bool) -> bool:
        """Whether a paged model passes again, after a change to its layers."""
        try:
            self._run_paged(batched)
        except Exception as error:
            raise_if_poisoned(error, self._model.device)
            return False
        return True

    def ignores_padding(self) -> bool:
        """Whether `generate()` gives a text the same logits when it is padded on the left."""
        short, long = self._texts
        padding = len(long) - len(short)
        output = self._model.generate(
            input_ids=self._tensor([[0] * padding + short, long]),
            attention_mask=self._tensor([[0] * padding + [1] * len(short), [1] * len(long)]),
            max_new_tokens=1,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return self._agree(output.logits[0][0], self._expected[0][-1])

    def _run_paged(self, batched: bool) -> Pool:
        """Two texts share passes, as a whole prompt, a prompt in chunks, and decodes."""
        pool = Pool(_BLOCKS * _BLOCK_SIZE)
        scheduler = StepScheduler(StepPolicy(2, _BUDGET), BlockCache(_BLOCKS, _BLOCK_SIZE))
        for key, text in enumerate(self._texts):
            scheduler.add(Sequence(key, text[:-_DECODES], len(text)))
        while pieces := scheduler.schedule():
            paged = PagedPass(Layout(pieces, _BLOCK_SIZE, self._model.device, batched), pool)
            logits = paged.run(self._model)
            self._check_layers(paged.windows)
            sampling = [piece for piece in pieces if piece.samples]
            for piece, row in zip(sampling, logits, strict=True):
                if not self._agree(row, self._expected[piece.sequence.key][piece.end - 1]):
                    raise ValueError("its paged logits differ from its plain ones")
            for piece in pieces:
                sequence, text = piece.sequence, self._texts[piece.sequence.key]
                scheduler.record(piece, text[piece.end] if piece.samples else None)
                if len(sequence.tokens) == len(text):
                    scheduler.remove(sequence)
        return pool

    def _check_layers(self, windows: list[int | None]) -> None:
        """Refuse what would go wrong only on texts longer than the probe's."""
        config = self._model.config.get_text_config()
        window = getattr(config, "sliding_window", None) or None
        kinds = getattr(config, "layer_types", None) or (
            ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        )
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"it has layers of type {', '.join(sorted(others))}")
        declared = [window if kind == "sliding_attention" else None for kind in kinds]
        if list(map(self._reach, windows)) != list(map(self._reach, declared)):
            raise NotImplementedError("its layers do not attend as its configuration says")

    def _reach(self, window: int | None) -> int:
        return min(window or self._context, self._context)

    def _agree(self, logits: Tensor, expected: Tensor) -> bool:
        # Rounding alone moves a half-precision model's output by more than the usual bound.
        tolerance = max(1e-4, 8 * torch.finfo(self._model.dtype).eps)
        logits, expected = logits.float(), expected.float()
        return bool((logits - expected).norm() <= tolerance * expected.norm())

    def _tensor(self, rows: list[list[Any]]) -> Tensor:
        return torch.tensor(rows, device=self._model.device)
