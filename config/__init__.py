"""Settings: what they are (settings.py) and where their values come from (sources.py)."""

from .settings import (
    ClientSettings,
    GatewaySettings,
    QueueSettings,
    Settings,
    check_name,
    parse_devices,
)
from .sources import ConfigError, WorkerConfig, load, load_client, load_worker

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
