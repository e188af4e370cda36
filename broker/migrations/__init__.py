"""The migration of a queue from key layout 1, which versions 0.1.0 and 0.2.0 wrote.

`runner.py` has the order of the work, `layout_1.py` reads the old values, and `steps.py` writes the
new ones. Each other module moves one kind of data.
"""

from .runner import Progress, migrate

__all__ = ["Progress", "migrate"]
