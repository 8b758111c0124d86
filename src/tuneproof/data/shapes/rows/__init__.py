"""Interprets what one row holds: cells, turns, options, images and preference pairs."""
