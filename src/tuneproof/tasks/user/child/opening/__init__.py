"""Put on PYTHONPATH outside the sandbox, so that each Python of the user's runs its one module."""
