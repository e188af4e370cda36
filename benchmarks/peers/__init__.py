"""jitney beside what people would pick instead, measured in one run.

The benchmarks run in jitney's environment. `driver` and what it imports also run in the peers'
environment, which has no jitney.
"""
