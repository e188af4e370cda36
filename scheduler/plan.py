"""What a scheduler answers."""

import math
from dataclasses import dataclass, field

from ..base.records import HeldTask
from .batching import Reason


@dataclass(slots=True, eq=False)
class Batch:
    number: int
    instance: str
    tasks: dict[int, HeldTask]
    """Those not yet finished, by key."""
    reason: Reason
    started_at: float | None = None
    """None while it is staged."""


@dataclass(slots=True)
class Plan:
    """What the worker must do now, and when it must ask again."""

    send: list[Batch] = field(default_factory=list)
    started: list[Batch] = field(default_factory=list)
    expired: list[HeldTask] = field(default_factory=list)
    wake_at: float = math.inf
