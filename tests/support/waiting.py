import time


def until(condition, timeout=60, what=None):
    """Poll until the condition is truthy, and return its value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still waiting for {what or condition}"
        time.sleep(0.01 if waited < 3 else 0.05)  # A model that is loading needs the core.
    return value
