"""Generates turns on the token tree."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tuneproof.workers.models.budget import token_budget
from tuneproof.workers.models.rows import TokenRow, common_length
from tuneproof.workers.sampling.completions import Completion, extend
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.attention import TreeAttentionMask, ancestry
from tuneproof.workers.token_tree.layers import lean_layers
from tuneproof.workers.token_tree.scoring import logits
from tuneproof.workers.token_tree.tree import TokenTree, split_by_budget

PROMPT_BUDGETS, CACHED_BUDGETS = 2, 8
"""Without activations to keep, a tree may start at and grow by this many token budgets."""
MAX_ROWS = 256
"""Each row holds a distribution over the whole vocabulary."""


class _Cache(DynamicCache):
    """Written in place. transformers' own copies all of itself for each token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.length, self._capacity = 0, capacity
        self._buffers: dict[int, list[Tensor]] = {}

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self.length

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if layer not in self._buffers:
            self._buffers[layer] = [
                new.new_empty(*new.shape[:2], self._capacity, new.shape[3]) for new in (keys, values)
            ]
        end = self.length + keys.shape[2]
        for buffer, new in zip(self._buffers[layer], (keys, values), strict=True):
            buffer[:, :, self.length : end] = new
        return tuple(buffer[:, :, :end] for buffer in self._buffers[layer])


def decode_on_tree(
    model: Any,
    prompts: Sequence[TokenRow],
    completions: Sequence[Completion],
    activations: ActivationCache | None = None,
) -> Iterator[int]:
    budget, new_tokens, ids = token_budget(model), completions[0].rules.max_new_tokens, [row.ids for row in prompts]
    max_rows = min(MAX_ROWS, max(1, CACHED_BUDGETS * budget // new_tokens))
    batches = list(split_by_budget(ids, PROMPT_BUDGETS * budget, max_rows))
    cache = _Cache(max(len(TokenTree([ids[row] for row in batch])) + len(batch) * new_tokens for batch in batches))
    # What all prompts start with stays in the cache from one batch to the next.
    shared = min(common_length(min(ids), max(ids)), min(map(len, ids)) - 1)
    for batch in batches:
        with torch.inference_mode(), lean_layers(model):
            _grow(
                model, TokenTree([ids[row] for row in batch]), [completions[row] for row in batch], cache, activations
            )
        cache.length = shared
        yield from batch


def _grow(
    model: Any, tree: TokenTree, completions: list[Completion], cache: _Cache, activations: ActivationCache | None
) -> None:
    """Each round adds one level to the tree. Finished rows drop out, and rows that agree so far share a node."""
    tips = {row: path[-1] for row, path in enumerate(tree.paths)}
    nodes = sorted(set(tips.values()))
    hidden = tree.forward(model, cache.length, cache=cache, activations=activations)[
        [node - cache.length for node in nodes]
    ]
    sees = ancestry(tree.ends(), torch.tensor(nodes)).to(model.device)
    while True:
        places = {node: place for place, node in enumerate(nodes)}
        extend([completions[row] for row in tips], logits(model, hidden), [places[tip] for tip in tips.values()])
        if not (running := {row: tip for row, tip in tips.items() if not completions[row].is_done}):
            return
        # Only new nodes will do: where one prompt is a prefix of another, an old node's hidden state is gone.
        cache.length = known = len(tree)
        tips = {row: tree.child(tip, completions[row].ids[-1], since=known) for row, tip in running.items()}
        nodes, inherited = list(range(known, len(tree))), sees[[places[parent] for parent in tree.parents[known:]]]
        sees = torch.cat([inherited, torch.eye(len(nodes), dtype=torch.bool, device=sees.device)], 1)
        hidden = tree.forward(model, known, TreeAttentionMask(sees[None]), cache, activations)
