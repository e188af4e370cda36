"""Inputs and outputs as values: how they are encoded, and converted to annotated types."""
