"""A run's results as text, as a file, and in docs/performance.md."""
