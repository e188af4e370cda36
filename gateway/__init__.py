"""The HTTP gateway: a thin adapter over the Python client, with no state of its own."""
