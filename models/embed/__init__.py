"""The built-in `embed` handler: sentence-transformers models, run with no padding."""

from .handler import DEFAULT_MODEL, Embed

__all__ = ["DEFAULT_MODEL", "Embed"]
