"""Cuts the rows of an update into parts that fit the budget, so that each prompt is still computed only once.

Small groups share a part. A group that is too large gets several. Its prompt then has a forward pass before them and
a backward pass after them, and in between they read its keys, values and states, and add up the gradients of those.
A long start that all prompts have in common, such as a system message, is computed once in the same way.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, pairwise
from typing import Any

import torch

from tuneproof.workers.models.budget import budgets
from tuneproof.workers.models.rows import TokenRow, common_length
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.attention import LayerMemory
from tuneproof.workers.token_tree.tree import NO_PREFIX, Prefix, TokenTree, split_by_budget


def update_in_parts(
    model: Any, rows: Sequence[TokenRow], activations: ActivationCache | None
) -> Iterator[tuple[list[TokenRow], Prefix]]:
    """Yield each part's rows and their computed prefix. Take a part's backward pass before asking for the next."""
    budget = budgets(model).tree
    rows = sorted(rows, key=lambda row: (row.prompt, row.context))
    start = _shared_start(rows) if _added_nodes([], rows) > budget else []
    if len(start) <= budget // 2:  # A short one costs less in every part than in a pass of its own.
        start = []
    with _computed_once(model, start, NO_PREFIX, activations) as prefix:
        part: list[TokenRow] = []
        size = 0
        for _, members in groupby(rows, lambda row: row.prompt):
            group = list(members)
            if part and size + _added_nodes(part[-1].context, group) > budget:
                yield part, prefix
                part, size = [], 0
            if _added_nodes(start, group) > budget:
                yield from _parts_of_a_group(model, group, prefix, budget, activations)
            else:
                size += _added_nodes(part[-1].context if part else start, group)
                part += group
        if part:
            yield part, prefix


def _shared_start(rows: list[TokenRow]) -> list[int]:
    """Return the tokens that all these rows' prompts start with. A single row shares nothing."""
    # A prompt's last token predicts the first of each answer, so it stays with them.
    length = min(common_length(rows[0].prompt, row.prompt[:-1]) for row in rows)
    return rows[0].prompt[:length] if len(rows) > 1 else []


def _added_nodes(previous: list[int], rows: list[TokenRow]) -> int:
    """Count the nodes that these sorted rows add to a tree whose last sequence is `previous`."""
    sequences = [previous, *(row.context for row in rows)]
    return sum(len(sequence) - common_length(before, sequence) for before, sequence in pairwise(sequences))


def _parts_of_a_group(
    model: Any, group: list[TokenRow], earlier: Prefix, budget: int, activations: ActivationCache | None
) -> Iterator[tuple[list[TokenRow], Prefix]]:
    prompt = _shared_start(group)
    batches = list(split_by_budget([row.context[len(prompt) :] for row in group], budget))
    with _computed_once(model, prompt if len(batches) > 1 else [], earlier, activations) as prefix:
        yield from (([group[index] for index in batch], prefix) for batch in batches)


@contextmanager
def _computed_once(
    model: Any, tokens: list[int], earlier: Prefix, activations: ActivationCache | None
) -> Iterator[Prefix]:
    """Extend `earlier` to these tokens. On leaving, take the gradients that have gathered back through their pass."""
    if len(tokens) <= earlier.length:
        yield earlier
        return
    computed: LayerMemory = {}
    TokenTree([tokens]).forward(model, earlier, activations, computed)
    detached = {layer: tuple(part.detach().requires_grad_() for part in parts) for layer, parts in computed.items()}
    yield Prefix(len(tokens), detached)
    pairs = [pair for layer in computed for pair in zip(computed[layer], detached[layer], strict=True)]
    trained = [(states, copy.grad) for states, copy in pairs if states.requires_grad and copy.grad is not None]
    torch.autograd.backward([states for states, _ in trained], [gradient for _, gradient in trained])
