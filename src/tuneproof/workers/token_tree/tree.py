"""The token tree: a batch laid out so that each distinct prefix is computed once. Scoring and decoding both use it.

The sequences "a b c" and "a b d" become the four nodes a, b, c and d, which go through the model as one sequence.
A node's position is its depth, and it attends only to itself and its ancestors. So the model gives it exactly the
hidden state that it would have in any of the sequences that pass through it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.loading import autocast, without_peft
from tuneproof.workers.models.rows import common_length
from tuneproof.workers.token_tree.activations import ROOT, ActivationCache
from tuneproof.workers.token_tree.attention import TreeAttentionMask, register_tree_attention
from tuneproof.workers.token_tree.layers import fused_linear_layers


class TokenTree:
    """Nodes are numbered from 0, and `tokens`, `parents` and `depths` have an entry for each."""

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        """For each sequence, this lists the node of each token."""
        self._children: dict[tuple[int, int], int] = {}
        self._slots: list[int | None] = []  # Each node's slot in the activation cache.
        # In sorted order, each node's descendants follow it without a gap, which `ends` and the mask rely on.
        for index in _sorted_indices(sequences):
            node = ROOT
            for token in sequences[index]:
                node = self.child(node, token)
                self.paths[index].append(node)

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int, since: int = 0) -> int:
        """Return the node of `token` under `parent`. It is made unless there is one numbered `since` or later."""
        node = self._children.get((parent, token), ROOT)
        if node < since:
            node = self._children[parent, token] = len(self)
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node

    def ends(self) -> Tensor:
        """Return where each node's subtree ends: node i and its descendants are `range(i, ends[i])`."""
        ends = list(range(1, len(self) + 1))
        for node in reversed(range(len(self))):
            if (parent := self.parents[node]) != ROOT:
                ends[parent] = max(ends[parent], ends[node])
        return torch.tensor(ends)

    def forward(
        self,
        model: Any,
        first: int = 0,
        tree_mask: TreeAttentionMask | None = None,
        cache: Any = None,
        activations: ActivationCache | None = None,
    ) -> Tensor:
        """Return the last hidden states of the nodes from `first` on. Earlier nodes must be in the key-value cache."""
        register_tree_attention()
        device = model.device
        cached_pass = activations.start_pass(self.tokens, self.parents, first, self._slots) if activations else None
        tree_mask = tree_mask or TreeAttentionMask.of_tree(self.ends().to(device), first, max(self.depths))
        # transformers builds no mask where it is given one. A model that used this one would fail `tree_obstacle`.
        unused_mask = torch.zeros((), dtype=torch.bool, device=device).expand(1, 1, len(self) - first, len(self))
        with autocast(model), fused_linear_layers(model, cached_pass):
            output = without_peft(model).base_model(
                input_ids=torch.tensor([self.tokens[first:]], device=device),
                position_ids=torch.tensor([self.depths[first:]], device=device),
                attention_mask=unused_mask,
                tree_mask=tree_mask,
                cache=cache,
                use_cache=cache is not None,
            )
        return output.last_hidden_state[0]


def _sorted_indices(sequences: Sequence[Sequence[int]]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda index: list(sequences[index]))


def split_by_budget(
    sequences: Sequence[Sequence[int]], budget: int, max_rows: float = float("inf")
) -> Iterator[list[int]]:
    """Yield the sequences' indices in batches whose trees fit the budget. One that is too long is a batch by itself."""
    batch: list[int] = []
    size = limit = 0
    for index in _sorted_indices(sequences):
        shared = common_length(sequences[batch[-1]], sequences[index]) if batch else 0
        added = len(sequences[index]) - shared
        if len(batch) == 1:  # A long prompt is paid for anyway, so its samples may add a budget of their own.
            limit = budget + (shared if shared > budget // 2 else 0)
        if batch and ((added and size + added > limit) or len(batch) >= max_rows):
            yield batch
            batch, size = [], 0
            added = len(sequences[index])
        batch.append(index)
        size += added
    if batch:
        yield batch
