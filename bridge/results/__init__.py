"""How a jitney result ends a Celery task: what is stored, and which tasks follow it."""
