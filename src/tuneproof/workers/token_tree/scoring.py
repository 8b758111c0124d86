"""Log-probs and divergences of rows, computed on a token tree, for the trainers' losses and for frozen models.

The tree gives each scored token the hidden state that predicts it. Distributions over the vocabulary are much larger
than those states, so they are made and dropped a slice at a time. Shapes: N states, D their width, V the vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.runtime.budgets import SLICES_PER_TREE
from tuneproof.workers.models.budget import budgets
from tuneproof.workers.models.loading import autocast
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.layers import fused_linear_layers
from tuneproof.workers.token_tree.tree import NO_PREFIX, Prefix, TokenTree, split_by_budget


def tree_log_probs(
    model: Any,
    rows: Sequence[TokenRow],
    temperature: float = 1.0,
    activations: ActivationCache | None = None,
    prefix: Prefix = NO_PREFIX,
) -> Tensor:
    """Return the log-probs of each row's scored tokens, one row after another."""
    by_row: dict[int, Tensor] = {}
    for indices in split_by_budget([row.context[prefix.length :] for row in rows], budgets(model).tree):
        batch = [rows[index] for index in indices]
        log_probs = _log_probs_on_one_tree(model, batch, temperature, activations, prefix)
        by_row.update(zip(indices, log_probs.split([len(row.scored) for row in batch]), strict=True))
    return torch.cat([by_row[index] for index in range(len(rows))])


def _log_probs_on_one_tree(
    model: Any, rows: Sequence[TokenRow], temperature: float, activations: ActivationCache | None, prefix: Prefix
) -> Tensor:
    tree, predictors = _tree_and_predictors(rows)
    pairs = torch.tensor([predictors, [token for row in rows for token in row.scored_ids]], device=model.device)
    (nodes_N, tokens_N), pair_of_token = pairs.unique(dim=1, return_inverse=True)
    hidden_ND = tree.forward(model, prefix, activations)[nodes_N - prefix.length]

    def pick_tokens(log_probs_NV: Tensor, part: slice) -> Tensor:
        return log_probs_NV.gather(1, tokens_N[part, None])[:, 0]

    return _reduce_distributions(model, hidden_ND, temperature, pick_tokens)[pair_of_token]


def tree_divergences(
    student: Any,
    teacher: Any,
    rows: Sequence[TokenRow],
    temperature: float,
    activations: ActivationCache | None,
    prefix: Prefix,
) -> tuple[Tensor, Tensor]:
    """Return each scored token's reverse KL over the vocabulary, and the student's entropy. The rows form one tree."""
    tree, predictors = _tree_and_predictors(rows)
    nodes_N, node_of_token = torch.tensor(predictors, device=student.device).unique(return_inverse=True)
    with torch.no_grad():
        teacher_hidden_ND = tree.forward(teacher)[nodes_N]
    entropies = []

    def reverse_kl(log_probs_NV: Tensor, part: slice) -> Tensor:
        with torch.no_grad():
            teacher_log_probs_NV = (logits_of(teacher, teacher_hidden_ND[part]) / temperature).log_softmax(-1)
        probabilities_NV = log_probs_NV.exp()
        entropies.append(-torch.linalg.vecdot(probabilities_NV.detach(), log_probs_NV.detach()))
        return torch.linalg.vecdot(probabilities_NV, log_probs_NV - teacher_log_probs_NV)

    with fused_linear_layers(teacher):
        hidden_ND = tree.forward(student, prefix, activations)[nodes_N - prefix.length]
        divergences_N = _reduce_distributions(student, hidden_ND, temperature, reverse_kl)
    return divergences_N[node_of_token], torch.cat(entropies)[node_of_token]


def _tree_and_predictors(rows: Sequence[TokenRow]) -> tuple[TokenTree, list[int]]:
    """Return the rows' tree, and for each scored token in turn the node that predicts it."""
    tree = TokenTree([row.context for row in rows])
    return tree, [path[position - 1] for path, row in zip(tree.paths, rows, strict=True) for position in row.scored]


def _reduce_distributions(
    model: Any, hidden_ND: Tensor, temperature: float, reduce: Callable[[Tensor, slice], Tensor]
) -> Tensor:
    """Return one number for each hidden state, which `reduce(log_probs_NV, part)` computes for a slice of them.

    Each number depends on its own state alone. So its gradient is as small as that state, and is taken at once.
    """
    size = max(1, budgets(model).tree // SLICES_PER_TREE)
    values, gradients = [], []
    with fused_linear_layers(model):
        for part in (slice(start, start + size) for start in range(0, len(hidden_ND), size)):
            states = hidden_ND[part].detach().requires_grad_(hidden_ND.requires_grad)
            logits_NV = logits_of(model, states)
            reduced = reduce((logits_NV if temperature == 1 else logits_NV / temperature).log_softmax(-1), part)
            del logits_NV
            values.append(reduced.detach())
            if states.requires_grad:
                gradients.append(torch.autograd.grad(reduced.sum(), states)[0])
    zero_with_gradient = ((hidden_ND - hidden_ND.detach()) * torch.cat(gradients)).sum(-1) if gradients else 0
    return torch.cat(values) + zero_with_gradient


def logits_of(model: Any, hidden_ND: Tensor) -> Tensor:
    with autocast(model):
        logits_NV = model.get_output_embeddings()(hidden_ND)
    if cap := getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        logits_NV = (logits_NV / cap).tanh() * cap
    return logits_NV.float()
