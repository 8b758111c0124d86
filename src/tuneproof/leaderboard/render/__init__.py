"""Draws a leaderboard: as tables of text, in the terminal, as files and as a page."""
