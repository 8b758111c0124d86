"""Values that depend on the whole vocabulary's logits, without keeping those for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.budget import learning_budget
from tuneproof.workers.fast.layers import lean_layers
from tuneproof.workers.models import autocast

SLICES_PER_BUDGET = 4


def logits(model: Any, hidden: Tensor) -> Tensor:
    with autocast(model):
        return model.get_output_embeddings()(hidden).float()


def from_distributions(
    model: Any, hidden: Tensor, temperature: float, value: Callable[[Tensor, slice], Tensor]
) -> Tensor:
    """One number for each hidden state: `value(log_probs, rows)`, a slice of rows at a time.

    Each number depends on its own state alone. So its gradient is as small as that state, and is taken at once.
    """
    size, values = max(1, learning_budget(model) // SLICES_PER_BUDGET), []
    slopes: list[Tensor] = []
    with lean_layers(model):
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            own = hidden[rows].detach().requires_grad_(hidden.requires_grad)
            scores = logits(model, own)
            found = value((scores if temperature == 1 else scores / temperature).log_softmax(-1), rows)
            del scores
            values.append(found.detach())
            slopes += torch.autograd.grad(found.sum(), own) if hidden.requires_grad else ()
    # The second term is zero, and has that gradient.
    return torch.cat(values) + (((hidden - hidden.detach()) * torch.cat(slopes)).sum(-1) if slopes else 0)
