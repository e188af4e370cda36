"""Where Celery producers leave a queue's messages: one list for each step of priority."""

_PRIORITY_STEPS = ("", "\x06\x163", "\x06\x166", "\x06\x169")


def list_keys(queue: str) -> list[str]:
    """In the order in which they are served."""
    return [queue + step for step in _PRIORITY_STEPS]
