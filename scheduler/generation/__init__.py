"""What each step of text generation computes, and in which cache blocks. No tensors."""

from .blocks import BlockCache
from .sequence import Sequence, scope_of
from .steps import CapacityPolicy, Piece, StepPolicy, StepScheduler
from .turns import Turns, Use

__all__ = [
    "BlockCache",
    "CapacityPolicy",
    "Piece",
    "Sequence",
    "StepPolicy",
    "StepScheduler",
    "Turns",
    "Use",
    "scope_of",
]
