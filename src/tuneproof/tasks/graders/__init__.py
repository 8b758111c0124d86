"""Holds the built-in graders. grader.py says what one is, and built_in.py finds them in the other modules."""
