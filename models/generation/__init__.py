"""The built-in `generate` handler: causal language models, with continuous batching."""

from .loading import DEFAULT_MODEL, load_engine

__all__ = ["DEFAULT_MODEL", "load_engine"]
