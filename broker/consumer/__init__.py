"""A worker's side of the broker: pulling tasks, and reporting what has become of them."""

from .calls import Consumer, Heartbeat, TenantSizes, Upkeep
from .pulls import Pulled
from .steps import PlacedChunk

__all__ = ["Consumer", "Heartbeat", "PlacedChunk", "Pulled", "TenantSizes", "Upkeep"]
