"""Celery's events and remote control, which Flower and `celery inspect` use."""
