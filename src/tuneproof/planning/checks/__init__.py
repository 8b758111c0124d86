"""Finds bad input before any model loads. preflight.py runs the checks of the other modules."""
