"""Builds a pipeline's leaderboard from its records. board.py computes it with stats/, and render/ draws it."""
