"""Every scheduling decision that a worker makes. No Redis, torch, threads or clock."""

from .batching import Policy
from .memory import MemoryLimit
from .resources import ResourcePool
from .scheduler import Batch, Plan, Scheduler

__all__ = ["Batch", "MemoryLimit", "Plan", "Policy", "ResourcePool", "Scheduler"]
