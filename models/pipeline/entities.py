"""Token classification that reads a whole text, in windows that overlap.

transformers' own `stride` finds each window's entities and then drops those that overlap, which
loses the parts of a name at a window's edge. Here each token takes its scores from one window, well
inside it, and the entities are found once, in the scores of the whole text.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import TokenClassificationPipeline

_PER_TOKEN = ("logits", "input_ids", "offset_mapping", "special_tokens_mask")


class WholeTextEntities(TokenClassificationPipeline):
    """The pipeline, with `stride` as the tokens that neighbouring windows share."""

    def _sanitize_parameters(self, stride: int | None = None, **parameters: Any) -> Any:  # type: ignore[override]
        _, forward, after = super()._sanitize_parameters(**parameters)
        overlap = {} if stride is None else {"stride": stride}
        return overlap, forward, after | overlap

    def _sizes(self, stride: int | None) -> tuple[int, int]:
        """The text's tokens in a window, and those of them that the next window has too."""
        tokenizer: Any = self.tokenizer
        room = tokenizer.model_max_length - tokenizer.num_special_tokens_to_add()
        if stride is not None and (type(stride) is not int or not 0 <= stride < room):
            raise ValueError(f"stride must be a whole number from 0 to {room - 1}, not {stride!r}")
        return room, min(128, room // 4) if stride is None else stride

    def preprocess(self, sentence: str, stride: int | None = None) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        tokenizer: Any = self.tokenizer
        room, overlap = self._sizes(stride)
        whole = tokenizer(
            sentence,
            return_tensors="pt",
            return_special_tokens_mask=True,
            return_offsets_mapping=tokenizer.is_fast,
            verbose=False,
        )
        is_special = whole["special_tokens_mask"][0].bool()
        special, own = is_special.nonzero()[:, 0], (~is_special).nonzero()[:, 0]
        starts = range(0, max(1, len(own) - overlap), room - overlap)
        for start in starts:
            places = torch.cat([special, own[start : start + room]]).sort().values
            window = {name: value[:, places] for name, value in whole.items()}
            yield window | {"sentence": sentence, "is_last": start == starts[-1]}

    def postprocess(self, all_outputs: Any, stride: int | None = None, **parameters: Any) -> Any:  # type: ignore[override]
        if len(all_outputs) > 1:
            all_outputs = [all_outputs[0] | self._join(all_outputs, self._sizes(stride)[1])]
        return super().postprocess(all_outputs, **parameters)  # type: ignore[no-untyped-call]

    def _join(self, outputs: list[dict[str, Any]], overlap: int) -> dict[str, Tensor]:
        """The windows' outputs, as the output of one pass over the whole text."""
        names = [name for name in _PER_TOKEN if outputs[0][name] is not None]
        windows = [
            {name: output[name][0][output["special_tokens_mask"][0] == 0] for name in names}
            for output in outputs
        ]
        seams = [
            self._seam(left["logits"][len(left["logits"]) - overlap :], right["logits"][:overlap])
            for left, right in pairwise(windows)
        ]
        parts = [
            slice(start, len(window["logits"]) - overlap + end)
            for window, start, end in zip(windows, [0, *seams], [*seams, overlap], strict=True)
        ]
        # The special tokens at the start stay, since an entity's `index` counts them.
        lead = int(outputs[0]["special_tokens_mask"][0].argmin())
        joined = {name: [outputs[0][name][0][:lead]] for name in names}
        for window, part in zip(windows, parts, strict=True):
            for name in names:
                joined[name].append(window[name][part])
        return {name: torch.cat(pieces)[None] for name, pieces in joined.items()}

    def _seam(self, left: Tensor, right: Tensor) -> int:
        """Where in their overlap one window takes over from another, given both their logits.

        That is the token nearest to the middle that both put outside any entity.
        """
        outside = int((self.model.config.label2id or {}).get("O", -1))
        middle = len(left) // 2
        free = ((left.argmax(-1) == outside) & (right.argmax(-1) == outside)).nonzero()[:, 0]
        return int(min(free.tolist(), key=lambda place: abs(place - middle), default=middle))
