"""A worker's side of the broker. The holder of a task is the worker that has pulled it."""

from .calls import Consumer, Heartbeat, PlacedChunk, TenantSizes, Upkeep
from .pulls import Pulled

__all__ = ["Consumer", "Heartbeat", "PlacedChunk", "Pulled", "TenantSizes", "Upkeep"]
