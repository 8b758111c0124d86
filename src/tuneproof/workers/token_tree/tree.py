"""The token tree: a batch laid out so that each distinct prefix is computed once.

Each node is a token. Its position is its depth, and it attends to its ancestors only, so the model gives it exactly
the hidden state that it would have in any of the sequences that pass through it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.loading import autocast, without_peft
from tuneproof.workers.models.rows import common_length
from tuneproof.workers.token_tree.activations import ROOT, ActivationCache
from tuneproof.workers.token_tree.attention import TreeAttentionMask, register_tree_attention
from tuneproof.workers.token_tree.layers import lean_layers


class TokenTree:
    def __init__(self, sequences: Sequence[Sequence[int]] = ()) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._slots: list[int | None] = []
        # In sorted order, each node's descendants follow it without a gap, which `Sight.of_tree` relies on.
        paths = {index: self.add(sequences[index]) for index in _sorted(sequences)}
        self.paths = [paths[index] for index in range(len(sequences))]
        """For each sequence, the node of each token."""

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int, since: int = 0) -> int:
        """The node of `token` under `parent`, which is made unless there is one numbered `since` or later."""
        node = self._children.get((parent, token), ROOT)
        if node < since:
            node = self._children[parent, token] = len(self)
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node

    def add(self, sequence: Sequence[int]) -> list[int]:
        node = ROOT
        return [node := self.child(node, token) for token in sequence]

    def ends(self) -> Tensor:
        """For each node, the number after its last descendant's."""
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
        """Hidden states of the nodes from `first` on. Those before it must be in `cache`."""
        register_tree_attention()
        device, visit = (
            model.device,
            activations.visit(self.tokens, self.parents, first, self._slots) if activations else None,
        )
        tree_mask = tree_mask or TreeAttentionMask.of_tree(self.ends().to(device), first, max(self.depths))
        # transformers builds no mask where it is given one. A model that used this one would fail the trial.
        unused = torch.zeros((), dtype=torch.bool, device=device).expand(1, 1, len(self) - first, len(self))
        with autocast(model), lean_layers(model, visit):
            output = without_peft(model).base_model(
                input_ids=torch.tensor([self.tokens[first:]], device=device),
                position_ids=torch.tensor([self.depths[first:]], device=device),
                attention_mask=unused,
                tree_mask=tree_mask,
                cache=cache,
                use_cache=cache is not None,
            )
        return output.last_hidden_state[0]


def _sorted(sequences: Sequence[Sequence[int]]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda index: list(sequences[index]))


def split_by_budget(
    sequences: Sequence[Sequence[int]], budget: int, max_rows: float = float("inf")
) -> Iterator[list[int]]:
    """Indices of sequences, in batches whose trees fit the budget. One that is too long gets a batch to itself."""
    batch: list[int] = []
    size = limit = 0
    for index in _sorted(sequences):
        shared = common_length(sequences[batch[-1]], sequences[index]) if batch else 0
        added = len(sequences[index]) - shared
        if len(batch) == 1:  # A long prompt is paid for anyway, so its samples may add a budget of their own.
            limit = budget + (shared if shared > budget // 2 else 0)
        if batch and ((added and size + added > limit) or len(batch) >= max_rows):
            yield batch
            batch, size, added = [], 0, len(sequences[index])
        batch.append(index)
        size += added
    if batch:
        yield batch
