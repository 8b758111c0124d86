"""Planning expands a pipeline into stages, checks its input before any model loads, and estimates its cost."""
