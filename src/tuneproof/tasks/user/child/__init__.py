"""Runs in the child process, maybe in a sandbox or another Python, so it must import nothing heavy."""
