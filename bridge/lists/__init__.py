"""The messages that still lie in Celery's lists, before jitney has admitted them."""
