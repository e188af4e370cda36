"""A request's headers, read at a fraction of what Starlette's class costs."""

from starlette.types import Scope


def header(scope: Scope, name: bytes) -> str:
    """Its value, or "". Several values are joined with commas. `name` is in lower case."""
    values = [value for key, value in scope["headers"] if key == name]
    return b",".join(values).decode("latin-1") if values else ""
