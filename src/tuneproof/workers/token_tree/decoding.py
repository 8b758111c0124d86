"""Generates completions on a token tree, as the `decode` function of a `LocalSampler`.

The prompts form a tree, and each round of decoding adds one node under each unfinished completion. Completions that
agree so far share their nodes, and finished ones drop out, so no work goes into repeated prompts or padding.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tuneproof.workers.models.budget import token_budget
from tuneproof.workers.models.rows import TokenRow, common_length
from tuneproof.workers.sampling.completions import Completion, add_next_tokens
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.attention import TreeAttentionMask, ancestry
from tuneproof.workers.token_tree.layers import fused_linear_layers
from tuneproof.workers.token_tree.scoring import logits_of
from tuneproof.workers.token_tree.tree import TokenTree, split_by_budget

PROMPT_BUDGETS, CACHED_BUDGETS = 2, 8
"""Decoding keeps nothing for a backward pass, so a tree may start at and grow by this many token budgets."""
MAX_ROWS = 256
"""A batch is limited in rows too, because each row holds a distribution over the whole vocabulary."""


class _KeyValueCache(DynamicCache):
    """This cache is written in place. transformers' own copies all of itself for each token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.length = 0
        self._capacity = capacity
        self._buffers: dict[int, list[Tensor]] = {}

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self.length

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        added = keys, values
        if layer not in self._buffers:
            self._buffers[layer] = [new.new_empty(*new.shape[:2], self._capacity, new.shape[3]) for new in added]
        end = self.length + keys.shape[2]
        for buffer, new in zip(self._buffers[layer], added, strict=True):
            buffer[:, :, self.length : end] = new
        return tuple(buffer[:, :, :end] for buffer in self._buffers[layer])


def decode_on_tree(
    model: Any,
    prompts: Sequence[TokenRow],
    completions: Sequence[Completion],
    activations: ActivationCache | None = None,
) -> Iterator[int]:
    """Grow a completion for each prompt, and yield the index of each that is done."""
    ids = [prompt.ids for prompt in prompts]
    new_tokens = completions[0].rules.max_new_tokens
    max_rows = min(MAX_ROWS, max(1, CACHED_BUDGETS * token_budget(model) // new_tokens))
    batches = list(split_by_budget(ids, PROMPT_BUDGETS * token_budget(model), max_rows))
    final_sizes = [len(TokenTree([ids[row] for row in batch])) + len(batch) * new_tokens for batch in batches]
    cache = _KeyValueCache(max(final_sizes))
    # What all prompts start with stays in the cache from one batch to the next.
    shared_length = min(common_length(min(ids), max(ids)), min(map(len, ids)) - 1)
    for batch in batches:
        tree = TokenTree([ids[row] for row in batch])
        with torch.inference_mode(), fused_linear_layers(model):
            _grow(model, tree, [completions[row] for row in batch], cache, activations)
        cache.length = shared_length
        yield from batch


def _grow(
    model: Any, tree: TokenTree, rows: list[Completion], cache: _KeyValueCache, activations: ActivationCache | None
) -> None:
    """Decode until every row is done. A tip is an unfinished row's last node. Shapes: T distinct tips, N nodes."""
    tip_of_row = {row: path[-1] for row, path in enumerate(tree.paths)}
    tips = sorted(set(tip_of_row.values()))
    hidden_TD = tree.forward(model, cache.length, None, cache, activations)[[tip - cache.length for tip in tips]]
    visible_TN = ancestry(tree.ends(), torch.tensor(tips)).to(model.device)
    while True:
        index_of_tip = {tip: index for index, tip in enumerate(tips)}
        logit_rows = [index_of_tip[tip] for tip in tip_of_row.values()]
        add_next_tokens([rows[row] for row in tip_of_row], logits_of(model, hidden_TD), logit_rows)
        unfinished = {row: tip for row, tip in tip_of_row.items() if not rows[row].is_done}
        if not unfinished:
            return
        # Only new nodes will do: where one prompt is a prefix of another, an old node's hidden state is gone.
        cache.length = first_new = len(tree)
        tip_of_row = {row: tree.child(tip, rows[row].ids[-1], since=first_new) for row, tip in unfinished.items()}
        tips = list(range(first_new, len(tree)))
        # A new tip attends to what its parent did, and to itself.
        inherited = visible_TN[[index_of_tip[parent] for parent in tree.parents[first_new:]]]
        visible_TN = torch.cat([inherited, torch.eye(len(tips), dtype=torch.bool, device=model.device)], 1)
        hidden_TD = tree.forward(model, first_new, TreeAttentionMask(visible_TN[None]), cache, activations)
