"""The command line: thin adapters over the worker, the client and the broker."""
