"""The commands with which an operator inspects and controls queues."""
