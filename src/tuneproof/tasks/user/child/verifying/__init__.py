"""Put on PYTHONPATH for a command in the sandbox, so that each Python there runs its one module."""
