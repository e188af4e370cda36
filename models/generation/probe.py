"""The self-tests at load. A model takes a fast path only after matching its own plain forward.

Several families accept a replaced attention and are then silently wrong.
"""

from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from ...base.host.devices import raise_if_poisoned
from ...scheduler.generation import BlockCache, Piece, Sequence, StepPolicy, StepScheduler
from ..precision import require_close
from .checkpoint import Checkpoint, plain_logits, probe_text
from .paged.forward import PagedPass
from .paged.layout import LayoutKind
from .paged.pool import Pool

_BLOCK_SIZE, _BUDGET, _DECODES = 4, 16, 2
# Long enough for a GPU's kernels to cut a prompt and a decode into parts.
_LONG_TOKENS, _CHUNK_TOKENS, _WINDOW = 600, 70, 100
# Rounding alone moves SmolLM2's logits on the probe text by 5 of them.
_EPSILONS = 16


class Probe:
    """Checks other ways to run a model against its plain logits. Build it before any change."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self._model = checkpoint.model
        self._context = checkpoint.context
        self.precision: torch.dtype = checkpoint.model.dtype
        """The format whose rounding may move the logits."""
        self.text = probe_text(checkpoint.model, checkpoint.tokenizer)
        self._texts = [self.text[::-2], self.text]
        self._expected = [plain_logits(self._model, text) for text in self._texts]

    def still_right(self, layout: LayoutKind) -> bool:
        """Whether a paged model passes again, after a change to its layers."""
        try:
            self.run_paged(layout)
        except Exception as error:
            raise_if_poisoned(error, self._model.device)
            return False
        return True

    def require_causal(self) -> None:
        """An encoder such as BERT can load with all its weights, and then writes nonsense."""
        half = len(self.text) // 2 + 1
        other = self.text[:half] + [self.text[half - 1]] * (len(self.text) - half)
        ours, theirs = plain_logits(self._model, other)[:half], self._expected[1][:half]
        complaint = (
            f"the model {self._name!r} is not causal; give a decoder. "
            "Later tokens move its earlier logits"
        )
        # As one row, so that a near tie between two experts for one token counts for little.
        require_close(ours.flatten(), theirs.flatten(), self._model.dtype, complaint, _EPSILONS)

    def require_same_steps(self, forward: Callable[[list[Piece]], Tensor]) -> None:
        """Two texts are read in chunks, decode together, and then the longer one goes on alone."""
        decodes = len(self._texts[0]) // 2
        rows, expected = [], []
        for pieces in self._steps(_BLOCK_SIZE, decodes):
            for piece, row in zip(pieces, forward(pieces), strict=True):
                if piece.samples:
                    rows.append(row)
                    expected.append(self._expected[piece.sequence.key][piece.end - 1])
        # As one row, for the sake of near ties between experts. A recurrent layer rounds a prompt
        # otherwise than a decode, so even float32 is given the leeway of one epsilon of float16.
        is_exact = self.precision == torch.float32
        dtype, epsilons = (torch.float16, 1) if is_exact else (self.precision, _EPSILONS)
        complaint = "its logits differ when it keeps its cache"
        require_close(torch.cat(rows), torch.cat(expected), dtype, complaint, epsilons)

    def run_paged(self, layout: LayoutKind, block_size: int = _BLOCK_SIZE) -> Pool:
        """Two texts share passes, as a whole prompt, a prompt in chunks, and decodes."""
        pool = Pool(self._blocks(block_size) * block_size)
        for pieces in self._steps(block_size, _DECODES):
            paged = PagedPass(layout(pieces, block_size, self._model.device), pool)
            logits = paged.run(self._model)
            self._check_layers(paged.windows)
            for piece, row in zip(pieces, logits, strict=True):
                self._require_close(row, self._expected[piece.sequence.key][piece.end - 1])
        return pool

    def require_same_attention(self, layout: LayoutKind, proven: LayoutKind, size: int) -> None:
        """Test another attention on blocks of `size`, also on a longer text and with a window."""
        like, device = self.run_paged(layout, size).layers[0], self._model.device
        blocks = list(reversed(range(-(-_LONG_TOKENS // size))))
        layer = like.new_empty((len(blocks) * size, *like.shape[1:]))
        layer.normal_(generator=torch.Generator(device).manual_seed(0))
        sequence = Sequence(0, [0] * _LONG_TOKENS, _LONG_TOKENS + 1, blocks=blocks)
        for tokens, window in product((_CHUNK_TOKENS, 1), (None, _WINDOW)):
            step = ([Piece(sequence, _LONG_TOKENS - tokens, _LONG_TOKENS, 0)], size, device)
            k, v = layer[:tokens].clone().tensor_split(2, dim=2)
            inputs = (k.flip(0), k, v, layer, None, window)
            ours, theirs = (kind(*step).attend(*inputs) for kind in (layout, proven))
            require_close(ours, theirs, k.dtype, "it differs on a long text, or with a window")

    def _steps(self, block_size: int, decodes: int) -> Iterator[list[Piece]]:
        """The steps that compute both texts. The last `decodes` tokens of each are its output."""
        cache = BlockCache(self._blocks(block_size), block_size, reuse=False)
        scheduler = StepScheduler(StepPolicy(2, _BUDGET), cache)
        for key, text in enumerate(self._texts):
            scheduler.add(Sequence(key, text[:-decodes], len(text)))
        while pieces := scheduler.schedule():
            yield pieces
            for piece in pieces:
                sequence, text = piece.sequence, self._texts[piece.sequence.key]
                scheduler.record(piece, text[piece.end] if piece.samples else None)
                if len(sequence.tokens) == len(text):
                    scheduler.remove(sequence)

    def _blocks(self, block_size: int) -> int:
        return 2 * -(-len(self.text) // block_size)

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

    def _require_close(self, logits: Tensor, expected: Tensor) -> None:
        complaint = "its paged logits differ from its plain ones"
        require_close(logits, expected, self.precision, complaint, _EPSILONS)
