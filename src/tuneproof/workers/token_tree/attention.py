"""Attention on a tree, at a cost that is linear in the tree's size and not, as with one dense mask, quadratic."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

BLOCK = {"cpu": 64, "cuda": 512}


class TreeAttentionMask:
    """Which nodes each node attends to. The queries are cut into blocks, each with only the keys that it can see."""

    def __init__(self, sees: Tensor, keys: Tensor | None = None) -> None:
        """`sees` is [blocks, queries, keys], and `keys` [blocks, keys] numbers them; None is every node."""
        self._sees, self._keys = sees, keys
        self._masks: dict[tuple[int, torch.dtype], Tensor] = {}

    @classmethod
    def of_tree(cls, ends: Tensor, first: int, depth: int) -> "TreeAttentionMask":
        """For the nodes from `first` on, in a tree where each node's descendants follow it, up to its end."""
        nodes, size = torch.arange(len(ends), device=ends.device), max(BLOCK[ends.device.type], depth // 2)
        if len(ends) < 1.5 * (size + depth):
            return cls(ancestry(ends, nodes[first:])[None])
        starts = nodes[first::size, None]
        queries = (starts + torch.arange(size, device=ends.device)).clamp(max=len(ends) - 1)
        # A block sees the ancestors of its first node, and itself.
        is_key = ancestry(ends, starts[:, 0]) | ((starts <= nodes) & (nodes < starts + size))
        keys = is_key.byte().argsort(dim=1, descending=True, stable=True)[:, : int(is_key.sum(1).max())]
        return cls((keys[:, None] <= queries[..., None]) & (queries[..., None] < ends[keys][:, None]), keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [1, heads, nodes, width] to [1, nodes, heads, width]."""
        (blocks, size, _), (_, heads, count, width), groups = self._sees.shape, query.shape, key.shape[1]
        # The heads that share their keys are stacked as further queries, so that the keys are not copied for each.
        stacked = pad(query, (0, 0, 0, blocks * size - count)) if blocks * size > count else query
        stacked = stacked.reshape(groups, heads // groups, blocks, size, width).permute(2, 0, 1, 3, 4).flatten(2, 3)
        if self._keys is not None:
            key, value = (
                one[0].index_select(1, self._keys.flatten()).unflatten(1, (blocks, -1)).transpose(0, 1)
                for one in (key, value)
            )
        output = scaled_dot_product_attention(
            stacked, key, value, self._mask(heads // groups, value.dtype), scale=scale
        )
        return (
            output.reshape(blocks, heads, size, -1)
            .transpose(1, 2)
            .reshape(1, blocks * size, heads, -1)[:, :count]
            .contiguous()
        )

    def _mask(self, repeats: int, dtype: torch.dtype) -> Tensor:
        if (repeats, dtype) not in self._masks:
            mask = torch.full(self._sees.shape, -torch.inf, dtype=dtype, device=self._sees.device)
            self._masks[repeats, dtype] = mask.masked_fill_(self._sees, 0).repeat(1, repeats, 1)[:, None]
        return self._masks[repeats, dtype]


def ancestry(ends: Tensor, rows: Tensor) -> Tensor:
    """[rows, nodes]: whether the column is the row's node or one of its ancestors."""
    return (torch.arange(len(ends), device=ends.device) <= rows[:, None]) & (rows[:, None] < ends)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    tree_mask: TreeAttentionMask | None = None,
    **kwargs: Any,
) -> Any:
    if tree_mask is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    if any(kwargs.get(name) is not None for name in ("position_bias", "softcap", "s_aux")):
        raise ValueError("this attention has a term that the tree does not compute")
    return tree_mask.attend(query, key, value, kwargs.get("scaling")), None


def register_tree_attention() -> None:
    """Make transformers' "sdpa" attention accept a `tree_mask`. A call without one computes what it did before.

    This holds for the whole process, so only a pass over a tree calls it, and never an import. It is not undone after
    the pass, because activation checkpointing runs the attention again during the backward pass.
    """
    AttentionInterface.register("sdpa", _attention)
