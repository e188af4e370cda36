"""Submitting tasks and reading their results, written once for both clients. See session.py."""
