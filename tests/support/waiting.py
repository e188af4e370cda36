import time


def until(condition, timeout=60, what=None):
    """Poll until the condition is truthy, and return its value."""
    give_up_at = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still waiting for {what or condition}"
        time.sleep(0.01)
    return value
