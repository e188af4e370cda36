"""The scheduler for handlers that take a whole batch at a time, and its parts."""
