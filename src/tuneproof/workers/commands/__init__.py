"""The parts of commands that need a model. Each is started with `python -m`, in an environment that has torch."""
