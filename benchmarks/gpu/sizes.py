"""How much work a comparison gets."""

from typing import NamedTuple


class Sizes(NamedTuple):
    texts: int
    texts_at_once: int
    requests: int
    requests_at_once: int
    long_prompt_tokens: int
    decode_steps: int


FULL = Sizes(16384, 256, 128, 32, 4096, 128)
TINY = Sizes(64, 16, 4, 2, 300, 8)
