"""The parts of `tuneproof export` that need no model, such as its card."""
