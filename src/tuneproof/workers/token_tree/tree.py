"""The token tree: a batch laid out so that each distinct prefix is computed once. Scoring and decoding both use it.

The sequences "a b c" and "a b d" become the four nodes a, b, c and d, which go through the model as one sequence.
A node's position is its depth, and it attends only to itself and its ancestors. So the model gives it exactly the
hidden state that it would have in any of the sequences that pass through it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tuneproof.workers.models.rows import common_length
from tuneproof.workers.token_tree.activations import ROOT, ActivationCache
from tuneproof.workers.token_tree.attention import LayerMemory, hidden_states
from tuneproof.workers.token_tree.segments import TreeAttention
from tuneproof.workers.token_tree.stretches import TreeRecurrence


class Prefix(NamedTuple):
    """An earlier pass has computed this many tokens, with which all of a tree's sequences start."""

    length: int
    memory: LayerMemory


NO_PREFIX = Prefix(0, {})


class TokenTree:
    """Nodes are numbered from 0, and `tokens`, `parents` and `depths` have an entry for each."""

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        """For each sequence, this lists the node of each token."""
        previous: Sequence[int] = []
        path: list[int] = []
        # In sorted order, each node's descendants follow it without a gap, which the attention relies on.
        for index in _sorted_indices(sequences):
            sequence = sequences[index]
            path = self.paths[index] = path[: common_length(previous, sequence)]
            for token in sequence[len(path) :]:
                self.parents.append(path[-1] if path else ROOT)
                self.depths.append(len(path))
                path.append(len(self.tokens))
                self.tokens.append(token)
            previous = sequence

    def __len__(self) -> int:
        return len(self.tokens)

    def forward(
        self,
        model: Any,
        prefix: Prefix = NO_PREFIX,
        activations: ActivationCache | None = None,
        kept: LayerMemory | None = None,
    ) -> Tensor:
        """Return the last hidden states of the nodes after the prefix.

        `kept` gets the keys and values of all nodes, and the recurrent states at the end of each sequence.
        """
        first, cached_pass = prefix.length, None
        if activations:
            slots = activations.slots_of(self.tokens[:first])
            cached_pass = activations.start_pass(self.tokens[first:], self.parents[first:], slots)
        attention = TreeAttention(self.parents, self.depths, first, prefix.memory, kept)
        recurrence = TreeRecurrence(self.parents, first, [path[-1] for path in self.paths], prefix.memory, kept)
        return hidden_states(model, [self.tokens[first:]], [self.depths[first:]], attention, recurrence, cached_pass)[0]


def _sorted_indices(sequences: Sequence[Sequence[int]]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda index: list(sequences[index]))


def split_by_budget(sequences: Sequence[Sequence[int]], budget: int) -> Iterator[list[int]]:
    """Yield the sequences' indices in batches whose trees fit the budget. One that is too long is a batch by itself."""
    batch: list[int] = []
    size = limit = 0
    for index in _sorted_indices(sequences):
        shared = common_length(sequences[batch[-1]], sequences[index]) if batch else 0
        added = len(sequences[index]) - shared
        if len(batch) == 1:  # A long prompt is paid for anyway, so its samples may add a budget of their own.
            limit = budget + (shared if shared > budget // 2 else 0)
        if batch and added and size + added > limit:
            yield batch
            batch, size = [], 0
            added = len(sequences[index])
        batch.append(index)
        size += added
    if batch:
        yield batch
