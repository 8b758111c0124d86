"""Turns the rows of a table into examples: which column holds what, and how each known shape is read."""
