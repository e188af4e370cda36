"""What the built-ins that call an HTTP server share: `proxy` and `webhook`."""
