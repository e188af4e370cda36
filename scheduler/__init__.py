"""Every decision that a worker makes. No Redis, torch, threads or clock."""

from .batch.batches import BatchScheduler
from .batch.memory import MemoryLimit
from .batching import BatchPolicy
from .interface import Batch, BatchPlan, Scheduler
from .resources import ResourcePool
from .sequences import SequenceScheduler

__all__ = [
    "Batch",
    "BatchPlan",
    "BatchPolicy",
    "BatchScheduler",
    "MemoryLimit",
    "ResourcePool",
    "Scheduler",
    "SequenceScheduler",
]
