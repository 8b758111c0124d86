"""The code that runs in a stage's own process. Nothing else may import torch, a trainer or a model."""
