"""Log-probs and divergences of rows, on the tree."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.budget import learning_budget, token_budget
from tuneproof.workers.models.loading import autocast
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.layers import lean_layers
from tuneproof.workers.token_tree.tree import TokenTree, split_by_budget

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


def _predictors(rows: Sequence[TokenRow]) -> tuple[TokenTree, list[int]]:
    """The rows' tree, and for each scored token in turn the node that predicts it."""
    tree = TokenTree([row.context for row in rows])
    return tree, [path[position - 1] for path, row in zip(tree.paths, rows, strict=True) for position in row.scored]


def tree_log_probs(
    model: Any, rows: Sequence[TokenRow], temperature: float = 1.0, activations: ActivationCache | None = None
) -> Tensor:
    """Log-probs of each row's scored tokens, one after another."""
    pieces: dict[int, Tensor] = {}
    for batch in split_by_budget([row.context for row in rows], token_budget(model)):
        own = [rows[place] for place in batch]
        found = _log_probs(model, own, temperature, activations).split([len(row.scored) for row in own])
        pieces.update(zip(batch, found, strict=True))
    return torch.cat([pieces[place] for place in range(len(rows))])


def _log_probs(model: Any, rows: Sequence[TokenRow], temperature: float, activations: ActivationCache | None) -> Tensor:
    tree, nodes = _predictors(rows)
    pairs = torch.tensor([nodes, [token for row in rows for token in row.targets]], device=model.device)
    (distinct, targets), index = pairs.unique(dim=1, return_inverse=True)
    hidden = tree.forward(model, activations=activations)[distinct]
    return from_distributions(model, hidden, temperature, lambda every, own: every.gather(1, targets[own, None])[:, 0])[
        index
    ]


def tree_divergences(
    student: Any, teacher: Any, rows: Sequence[TokenRow], temperature: float, activations: ActivationCache | None
) -> tuple[Tensor, Tensor]:
    """At each scored token, the reverse KL over the whole vocabulary and the student's entropy. For one tree's rows."""
    tree, nodes = _predictors(rows)
    distinct, index = torch.tensor(nodes, device=student.device).unique(return_inverse=True)
    with torch.no_grad():
        taught = tree.forward(teacher)[distinct]
    entropies = []

    def divergence(own: Tensor, part: slice) -> Tensor:
        with torch.no_grad():
            theirs = (logits(teacher, taught[part]) / temperature).log_softmax(-1)
        probabilities = own.exp()
        entropies.append(-torch.linalg.vecdot(probabilities.detach(), own.detach()))
        return torch.linalg.vecdot(probabilities, own - theirs)

    with lean_layers(teacher):
        divergences = from_distributions(
            student, tree.forward(student, activations=activations)[distinct], temperature, divergence
        )
    return divergences[index], torch.cat(entropies)[index]
