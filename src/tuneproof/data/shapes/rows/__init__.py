"""This folder interprets what one row holds: cells, turns, options, images and preference pairs."""
