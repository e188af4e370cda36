"""What a worker publishes about itself for one queue, and the orders that it takes."""

from msgspec import Struct


class InstanceState(Struct, frozen=True):
    id: str
    device: str
    consumers: int


class Order(Struct, frozen=True):
    id: str
    devices: tuple[str, ...]


class Roster(Struct, frozen=True):
    name: str
    instances: list[InstanceState]
    """Those whose handler is loaded."""
    loading: int = 0
    order: str = ""
    """The id of the last order that was carried out, or that failed with `order_error`."""
    order_error: str = ""
