"""What the gateway keeps in Redis outside any queue: API keys and uploaded files."""
