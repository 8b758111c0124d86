"""Holds the built-in graders: their table is in built_in.py, and the longer ones have a file each."""
