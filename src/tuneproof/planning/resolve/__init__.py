"""Resolves what a pipeline file names (sources, code, models and judges) to identities and local paths."""
