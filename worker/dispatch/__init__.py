"""Moves the tasks that a worker holds: from a pull to an instance, and on to the reports."""
