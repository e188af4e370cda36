"""jitney's benchmarks. `python -m benchmarks --list` names them.

A benchmark is a function that takes a `harness.Run` and yields each `figures.Figure` that it
measures. Its docstring is its method, and `catalogue` gives it its name.
"""
