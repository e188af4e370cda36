"""What every other package shares: records, errors, encodings and the engine protocol."""
