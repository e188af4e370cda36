"""How long to wait before trying again. Every retry and every poll in jitney uses this formula."""

_MAX_DOUBLINGS = 64


def backoff(earlier_waits: int, first_s: float, max_s: float) -> float:
    """The first wait is `first_s`, and each further one is twice the last, up to `max_s`."""
    return min(first_s * 2.0 ** min(earlier_waits, _MAX_DOUBLINGS), max_s)


class Backoff:
    """The waits between the tries of one thing."""

    def __init__(self, first_s: float, max_s: float) -> None:
        self._range_s = first_s, max_s
        self._waits = 0

    def next_s(self) -> float:
        self._waits += 1
        return backoff(self._waits - 1, *self._range_s)

    def reset(self) -> float:
        """A try has succeeded, so there is no wait, and the next one is short again."""
        self._waits = 0
        return 0.0
