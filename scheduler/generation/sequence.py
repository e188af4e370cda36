"""A sequence is one request for text. Steps compute its known tokens, and then add new ones.

A block's digest covers the scope and every token up to the block's end, so two sequences can
share a block only if they agree on all of that.
"""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256


def scope_of(model: str, tenant: bytes, salt: str) -> bytes:
    """The root of a chain of digests. Sequences of different scopes share nothing."""
    parts = (model.encode(errors="surrogatepass"), tenant, salt.encode(errors="surrogatepass"))
    # Hashing each part first keeps ("ab", "c") apart from ("a", "bc").
    return sha256(b"".join(sha256(part).digest() for part in parts)).digest()


@dataclass(eq=False, slots=True)
class Sequence:
    """One request as the step scheduler sees it: its tokens, and the blocks that hold them."""

    key: int
    tokens: list[int]
    """The prompt, then the output so far."""
    max_length: int
    """The prompt and its longest output. The last of these tokens is never computed."""
    scope: bytes = b""
    open_ended: bool = False
    """Whether its caller set no limit. It seldom reaches `max_length`, so nothing is reserved."""
    priority: int = 1
    ticket: int = 0
    """Its place within its priority, given on arrival and kept through every hold and pause."""
    computed: int = 0
    reached: int = 0
    """The most that `computed` has ever been."""
    shelter_s: float = 0.0
    """The time that it may yet spend on new tokens before a higher priority can take its blocks."""
    blocks: list[int] = field(default_factory=list)
    cached: int | None = None
    """The tokens that came from the cache when it first started. None until then."""
    _digests: list[bytes] = field(default_factory=list)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def digest(self, index: int, block_size: int) -> bytes:
        """The name of block `index`, whose tokens must all be known."""
        while len(self._digests) <= index:
            start = len(self._digests) * block_size
            parent = self._digests[-1] if self._digests else self.scope
            tokens = array("q", self.tokens[start : start + block_size])
            self._digests.append(sha256(parent + tokens.tobytes()).digest())
        return self._digests[index]
