"""Clients for the contenders, and the ways in which they send."""
