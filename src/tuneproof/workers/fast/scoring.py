"""Log-probs and divergences of rows, on the tree."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.budget import token_budget
from tuneproof.workers.fast.head import from_distributions, logits
from tuneproof.workers.fast.layers import lean_layers
from tuneproof.workers.fast.tape import Tape
from tuneproof.workers.fast.tree import TokenTree, split_by_budget
from tuneproof.workers.rows import Row


def _predictors(rows: Sequence[Row]) -> tuple[TokenTree, list[int]]:
    """The rows' tree, and for each scored token in turn the node that predicts it."""
    tree = TokenTree([row.context for row in rows])
    return tree, [path[position - 1] for path, row in zip(tree.paths, rows, strict=True) for position in row.scored]


def tree_log_probs(model: Any, rows: Sequence[Row], temperature: float = 1.0, tape: Tape | None = None) -> Tensor:
    """Log-probs of each row's scored tokens, one after another."""
    pieces: dict[int, Tensor] = {}
    for batch in split_by_budget([row.context for row in rows], token_budget(model)):
        own = [rows[place] for place in batch]
        found = _log_probs(model, own, temperature, tape).split([len(row.scored) for row in own])
        pieces.update(zip(batch, found, strict=True))
    return torch.cat([pieces[place] for place in range(len(rows))])


def _log_probs(model: Any, rows: Sequence[Row], temperature: float, tape: Tape | None) -> Tensor:
    tree, nodes = _predictors(rows)
    pairs = torch.tensor([nodes, [token for row in rows for token in row.targets]], device=model.device)
    (distinct, targets), index = pairs.unique(dim=1, return_inverse=True)
    hidden = tree.forward(model, tape=tape)[distinct]
    return from_distributions(model, hidden, temperature, lambda every, own: every.gather(1, targets[own, None])[:, 0])[
        index
    ]


def tree_divergences(
    student: Any, teacher: Any, rows: Sequence[Row], temperature: float, tape: Tape | None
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
        divergences = from_distributions(student, tree.forward(student, tape=tape)[distinct], temperature, divergence)
    return divergences[index], torch.cat(entropies)[index]
