"""Runs a model that failed the self-test through its own `generate()`, a few tokens a step.

Nothing is kept between steps but tokens, so tasks still join, leave and resume at any step. Tokens
are picked by the same sampler as on the paged path; `generate()` is only told the outcome.
"""

from typing import Any

import torch
from torch import Tensor

from ...base.host.devices import failure_of
from ...base.records import Failure
from ...scheduler import MemoryLimit
from ...scheduler.generation import StepPolicy, Turns, Use
from .checkpoint import Checkpoint
from .completion import Completion
from .sampling.penalties import penalise
from .sampling.picking import Picks

# Each step computes its prompts again. More tokens would spread that cost, but delay streams,
# cancels and newcomers.
STEP_TOKENS = 32


class FallbackRunner:
    """Advances completions in turns through the model's own `generate()`, with no cache.

    `pads` says whether texts of different lengths may share a batch.
    """

    def __init__(self, checkpoint: Checkpoint, policy: StepPolicy, pads: bool) -> None:
        self._checkpoint = checkpoint
        self._device = checkpoint.model.device
        self._pads = pads
        self._slots = policy.max_batch_size
        self._budget = MemoryLimit(policy.max_num_tokens)
        self._line: list[Completion] = []
        self._turns = Turns()
        self._last: dict[Completion, int] = {}
        self._is_owed = False
        """Whether the last step was the turn of a lower priority."""

    def add(self, completion: Completion) -> None:
        self._line.append(completion)

    def remove(self, completion: Completion) -> None:
        self._line.remove(completion)

    def gauges(self) -> dict[str, int]:
        return {}

    def record_time(self, seconds: float) -> None:
        token_s = seconds / sum(self._last.values())
        uses = [Use(_priority(one), n * token_s, self._is_owed) for one, n in self._last.items()]
        self._turns.record(seconds, uses, set(map(_priority, self._line)))

    def step(self) -> dict[Completion, int]:
        batch = self._next_batch()
        padded = len(batch) * max(map(_length, batch))
        failure = self._run(batch)
        if failure is None:
            self._budget.fitted()
        elif len(batch) == 1:
            batch[0].failure = failure
        elif failure.code == "out_of_memory":
            self._budget.ran_out(padded)
        else:
            for completion in batch:
                if not completion.ended and (failure := self._run([completion])):
                    completion.failure = failure
        self._last = {completion: _length(completion) for completion in batch}
        self._line.sort(key=self._last.__contains__)  # They go to the back.
        return self._last

    def _next_batch(self) -> list[Completion]:
        """By priority from the front of the line, as many as fit when padded; at least one."""
        owed = self._turns.owed(set(map(_priority, self._line)))
        self._is_owed = bool(owed)
        line = [one for one in self._line if not owed or _priority(one) == owed[0]]
        batch: list[Completion] = []
        longest = 0
        for completion in sorted(line, key=_priority)[: self._slots]:
            length = _length(completion)
            fits = max(longest, length) * (len(batch) + 1) <= self._budget.size
            if batch and not (fits and (self._pads or length == longest)):
                break
            batch.append(completion)
            longest = max(longest, length)
        return batch

    @torch.inference_mode()
    def _run(self, batch: list[Completion]) -> Failure | None:
        texts = [completion.request.prompt + completion.output for completion in batch]
        longest = max(map(len, texts))

        def padded(rows: list[list[int]]) -> Tensor:
            rows = [[0] * (longest - len(row)) + row for row in rows]
            return torch.tensor(rows, device=self._device)

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, completion in enumerate(batch) if not completion.ended]
            live = [batch[row] for row in rows]
            Picks(live, penalise(live, logits[rows])).push()
            forced = torch.full_like(logits, -torch.inf)
            forced[range(len(batch)), [0 if one.ended else one.output[-1] for one in batch]] = 0
            return forced

        def ended(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([one.ended for one in batch], device=self._device)

        for completion in batch:
            completion.started = True
        try:
            self._checkpoint.model.generate(
                input_ids=padded(texts),
                attention_mask=padded([[1] * len(text) for text in texts]),
                # A row that has ended is still fed tokens, and must not run past the context.
                max_new_tokens=min(STEP_TOKENS, self._checkpoint.context - longest),
                logits_processor=[pick],
                stopping_criteria=[ended],
            )
        except Exception as error:
            return failure_of(error, self._device)
        return None


def _length(completion: Completion) -> int:
    return len(completion.request.prompt) + len(completion.output)


def _priority(completion: Completion) -> int:
    return completion.task.priority
