"""Compare post-training methods on a task, with proof that each run really trained."""
