"""The proof that a run trained: its evidence, and the claims that are pure functions of that evidence."""
