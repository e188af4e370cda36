"""The commands that serve until they are stopped: `worker`, `gateway` and `exporter`."""
