"""Writes, reads, verifies and finds records: the small, committed files that hold each run's result."""
