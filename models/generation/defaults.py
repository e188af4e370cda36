"""What a checkpoint's generation_config.json means for its requests.

Each setting there that would change the tokens of `generate()` is applied, or stops the load.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

Processor = Callable[[Any, Any], Tensor]
"""One of transformers' logits processors. It takes a sequence's tokens and its logits, as rows."""

_NOT_SUPPORTED: dict[str, object] = {
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "watermarking_config": None,
}
"""The settings that cannot be applied, each with the value besides None that asks for nothing."""


@dataclass(frozen=True)
class Defaults:
    """The settings of the checkpoint that its requests start from."""

    temperature: float
    """For a request that leaves the choice to the checkpoint."""
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    max_tokens: int | None
    stop: tuple[str, ...]
    filters: tuple[Processor, ...]
    """They narrow the tokens to sample from, after `top_k`, `top_p` and `min_p`."""
    rules: Callable[[int], tuple[Processor, ...]]
    """For a prompt of some length, the processors that forbid or favour tokens."""


def override_settings(config: Any, overrides: object) -> None:
    """Change a `GenerationConfig` as the option `generation_config` says."""
    if not isinstance(overrides, dict):
        raise ValueError('the option generation_config must be an object, as in {"num_beams": 1}')
    known = transformers.GenerationConfig().to_dict()  # type: ignore[no-untyped-call]
    if overrides.get("temperature") is not None:  # The model's do_sample must not void it.
        config.do_sample = None
    for setting, value in overrides.items():
        if setting not in known:
            raise ValueError(f"the option generation_config has the unknown setting {setting!r}")
        setattr(config, setting, value)


def read_defaults(
    name: str, config: Any, ends: Collection[int], vocabulary: int, device: torch.device
) -> Defaults:
    """`config` is the `GenerationConfig` of the model `name`."""
    settings = _Settings(name, config, str(device))
    for setting, neutral in _NOT_SUPPORTED.items():
        if getattr(config, setting, None) not in (None, neutral):
            raise settings.error(setting, "generate cannot apply that")
    temperature = settings.number("temperature", 1, 0, 100)
    penalty = settings.number("repetition_penalty", 1, 0.01, 100)
    return Defaults(
        temperature=0.0 if config.do_sample is False else temperature,
        top_k=max(int(settings.number("top_k", 0, -1, math.inf)), 0),
        top_p=settings.number("top_p", 1, 0, 1),
        min_p=settings.number("min_p", 0, 0, 1),
        repetition_penalty=penalty,
        max_tokens=int(settings.number("max_new_tokens", 0, 1, math.inf)) or None,
        stop=settings.stop_strings(),
        filters=settings.filters(),
        rules=settings.rules(list(ends), vocabulary),
    )


class _Settings:
    """Reads one `GenerationConfig`. A value that cannot be used is an error that names it."""

    def __init__(self, name: str, config: Any, device: str) -> None:
        self._name = name
        self._config = config
        self._device = device

    def error(self, setting: str, reason: str) -> ValueError:
        return ValueError(
            f"the generation config of {self._name!r} has {setting} "
            f"{getattr(self._config, setting)!r:.60}, but {reason}; to serve without it, "
            f"add --option 'generation_config={{\"{setting}\": null}}'"
        )

    def number(self, setting: str, default: float, minimum: float, maximum: float) -> float:
        value = getattr(self._config, setting)
        if value is None:
            return default
        if type(value) not in (int, float) or not minimum <= value <= maximum:
            bounds = (
                f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
            )
            raise self.error(setting, f"it must be a number {bounds}")
        return float(value)

    def stop_strings(self) -> tuple[str, ...]:
        value = self._config.stop_strings or []
        stops = value if isinstance(value, list) else [value]
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise self.error("stop_strings", "it must be a list of strings that are not empty")
        return tuple(stops)

    def filters(self) -> tuple[Processor, ...]:
        filters: list[Processor] = []
        if (mass := self.number("typical_p", 1, 1e-9, 1)) < 1:
            filters.append(transformers.TypicalLogitsWarper(mass))
        if 0 < (epsilon := self.number("epsilon_cutoff", 0, 0, 1)) < 1:
            filters.append(transformers.EpsilonLogitsWarper(epsilon))
        if 0 < (eta := self.number("eta_cutoff", 0, 0, 1)) < 1:
            filters.append(transformers.EtaLogitsWarper(eta, device=self._device))
        return tuple(filters)

    def rules(self, ends: list[int], vocabulary: int) -> Callable[[int], tuple[Processor, ...]]:
        device = self._device
        # Each takes the setting's value and the prompt's length.
        makers: dict[str, Callable[[Any, int], Processor]] = {
            "sequence_bias": lambda value, _: transformers.SequenceBiasLogitsProcessor(value),
            "no_repeat_ngram_size": lambda size, _: transformers.NoRepeatNGramLogitsProcessor(size),
            "bad_words_ids": lambda words, _: transformers.NoBadWordsLogitsProcessor(words, ends),
            "min_length": lambda minimum, _: transformers.MinLengthLogitsProcessor(
                minimum, ends, device
            ),
            "min_new_tokens": lambda minimum, length: transformers.MinLengthLogitsProcessor(
                length + minimum, ends, device
            ),
            "suppress_tokens": lambda tokens, _: transformers.SuppressTokensLogitsProcessor(
                tokens, device
            ),
            "begin_suppress_tokens": lambda tokens, length: (
                transformers.SuppressTokensAtBeginLogitsProcessor(tokens, length, device)
            ),
        }
        values = {setting: value for setting in makers if (value := getattr(self._config, setting))}
        if "min_new_tokens" in values:  # It takes the other's place in generate() too.
            values.pop("min_length", None)
        prompt = torch.zeros(1, 1, dtype=torch.long, device=device)
        for setting, value in values.items():
            try:
                makers[setting](value, 1)(prompt, torch.zeros(1, vocabulary, device=device))
            except (TypeError, ValueError, IndexError) as error:
                raise self.error(setting, f"transformers refuses it ({error!s:.200})") from error
        return lambda length: tuple(makers[name](value, length) for name, value in values.items())
