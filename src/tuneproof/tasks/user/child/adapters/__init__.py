"""Adapts the environments of OpenEnv and verifiers, in the child process. Start at handler.py."""
