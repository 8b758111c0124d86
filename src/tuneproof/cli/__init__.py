"""The command line: main.py declares every command and flag, and each other module carries out a command."""
