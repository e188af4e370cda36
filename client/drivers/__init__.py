"""How the client's core waits. The core itself does no I/O, and knows neither threads nor loops.

It is written once, as coroutines that await a `Driver`. `LoopDriver` serves them with
redis.asyncio. `ThreadDriver` blocks instead, so its coroutines never suspend, and `block` runs one
like a function.
"""

from .interface import Batcher, Driver, Signal
from .threads import ThreadDriver, block

__all__ = ["Batcher", "Driver", "Signal", "ThreadDriver", "block"]
