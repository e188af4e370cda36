"""Scheduling for the handlers whose work another server does: `proxy` and `webhook`."""

from .requests import RequestScheduler
from .throttle import Throttle

__all__ = ["RequestScheduler", "Throttle"]
