"""How a task's examples become prompts, sampled episodes, rewards and grades, in training and evaluation alike."""
