"""Holds the task contract (start at contract.py), the graders, and the running of users' code."""
