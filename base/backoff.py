"""How long to wait before trying again. Every retry and every poll in jitney uses this formula."""

_MAX_DOUBLINGS = 64


def backoff(earlier_waits: int, first_s: float, max_s: float) -> float:
    """The first wait is `first_s`, and each further one is twice the last, up to `max_s`."""
    return min(first_s * 2.0 ** min(earlier_waits, _MAX_DOUBLINGS), max_s)
