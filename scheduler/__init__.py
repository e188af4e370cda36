"""Every scheduling decision that a worker makes. No Redis, torch, threads or clock."""

from .batching import Policy
from .memory import MemoryLimit
from .plan import Batch, Plan
from .resources import ResourcePool
from .scheduler import Scheduler
from .sequences import SequenceScheduler

__all__ = [
    "Batch",
    "MemoryLimit",
    "Plan",
    "Policy",
    "ResourcePool",
    "Scheduler",
    "SequenceScheduler",
]
