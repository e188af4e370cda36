"""The settings (settings.py), the values that they take (values.py), and where those are set."""

from ..base.names import check_name
from .settings import ClientSettings, GatewaySettings, QueueSettings, Settings
from .sources import ConfigError, WorkerConfig, load, load_client, load_worker
from .values import parse_devices

__all__ = [
    "ClientSettings",
    "ConfigError",
    "GatewaySettings",
    "QueueSettings",
    "Settings",
    "WorkerConfig",
    "check_name",
    "load",
    "load_client",
    "load_worker",
    "parse_devices",
]
