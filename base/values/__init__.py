"""Checks a decoded value against a type, for a handler's inputs and for a caller's outputs."""
