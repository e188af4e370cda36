"""The commands that run a file of inputs through a queue: `map` and `job`."""
