"""Results that go elsewhere, once: to Celery's backend, to a chain's next stage, or as notices."""
