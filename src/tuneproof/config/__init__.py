"""The pipeline file: its schema, and the one-line errors for mistakes in it."""
