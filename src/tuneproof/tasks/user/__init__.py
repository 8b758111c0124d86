"""Runs users' functions, commands, tools and environments, each in a child process."""
