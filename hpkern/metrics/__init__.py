"""Scores, intervals and tests, on arrays."""
