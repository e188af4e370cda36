"""Prometheus metrics and health probes, for a worker and for the exporter."""

from .exporter import Exporter
from .worker import Monitor

__all__ = ["Exporter", "Monitor"]
