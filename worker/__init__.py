"""The process that pulls, schedules and publishes. It never imports torch or a handler."""
