"""Decides where a stage runs: its device, sampler, environment or image, and whether it fits in memory."""
