"""Attention on a token tree, at a cost that is linear in the tree's size. One dense mask would make it quadratic.

A node attends only to its ancestors. So the nodes are cut into blocks of neighbours, and each block is given just the
keys that one of its nodes can see. A suffix gives a tensor's shape: N nodes, B blocks, Q queries and K keys of a
block, H query heads, G key-value heads, and D the width of a head.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

BLOCK = {"cpu": 64, "cuda": 512}
"""A block has at least this many queries."""


class TreeAttentionMask:
    """`visible_BQK` says which keys each query attends to. `keys_BK` gives those keys' nodes, or None for all nodes."""

    def __init__(self, visible_BQK: Tensor, keys_BK: Tensor | None = None) -> None:
        self._visible_BQK, self._keys_BK = visible_BQK, keys_BK
        self._biases: dict[tuple[int, torch.dtype], Tensor] = {}

    @classmethod
    def of_tree(cls, ends_N: Tensor, first: int, depth: int) -> "TreeAttentionMask":
        """Return the mask for the nodes from `first` on, given the tree's `ends()` and its greatest depth."""
        nodes_N = torch.arange(len(ends_N), device=ends_N.device)
        block_size = max(BLOCK[ends_N.device.type], depth // 2)
        if len(ends_N) < 1.5 * (block_size + depth):  # Blocks would save too little.
            return cls(ancestry(ends_N, nodes_N[first:])[None])
        starts_B1 = nodes_N[first::block_size, None]
        queries_BQ1 = (starts_B1 + nodes_N[:block_size]).clamp(max=len(ends_N) - 1)[..., None]
        # A block's keys are the ancestors of its first node, and its own nodes.
        is_key_BN = ancestry(ends_N, starts_B1[:, 0]) | ((starts_B1 <= nodes_N) & (nodes_N < starts_B1 + block_size))
        keys_BK = is_key_BN.byte().argsort(dim=1, descending=True, stable=True)[:, : int(is_key_BN.sum(1).max())]
        return cls((keys_BK[:, None] <= queries_BQ1) & (queries_BQ1 < ends_N[keys_BK][:, None]), keys_BK)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Take queries as [1, H, N, D], and keys and values as [1, G, N, D]. Return the output as [1, N, H, D]."""
        blocks, block_size, _ = self._visible_BQK.shape
        _, heads, nodes, width = query.shape
        repeats = heads // key.shape[1]
        if blocks * block_size > nodes:
            query = pad(query, (0, 0, 0, blocks * block_size - nodes))
        # The heads that share their keys are stacked as further queries, so that the keys are not copied for each.
        query_BGQD = query.reshape(-1, repeats, blocks, block_size, width).permute(2, 0, 1, 3, 4).flatten(2, 3)
        key_BGKD, value_BGKD = self._by_block(key), self._by_block(value)
        bias = self._bias(repeats, value.dtype)
        output = scaled_dot_product_attention(query_BGQD, key_BGKD, value_BGKD, bias, scale=scale)
        output_BQHD = output.reshape(blocks, heads, block_size, -1).transpose(1, 2)
        return output_BQHD.reshape(1, blocks * block_size, heads, -1)[:, :nodes].contiguous()

    def _by_block(self, states_1GND: Tensor) -> Tensor:
        if self._keys_BK is None:
            return states_1GND
        return states_1GND[0].index_select(1, self._keys_BK.flatten()).unflatten(1, self._keys_BK.shape).transpose(0, 1)

    def _bias(self, repeats: int, dtype: torch.dtype) -> Tensor:
        """Return the mask as 0 and -inf. It is built once for all layers."""
        if (repeats, dtype) not in self._biases:
            bias = torch.full(self._visible_BQK.shape, -torch.inf, dtype=dtype, device=self._visible_BQK.device)
            self._biases[repeats, dtype] = bias.masked_fill_(self._visible_BQK, 0).repeat(1, repeats, 1)[:, None]
        return self._biases[repeats, dtype]


def ancestry(ends_N: Tensor, queries_Q: Tensor) -> Tensor:
    """Return, as [Q, N], whether each node is the query's node or one of its ancestors."""
    return (torch.arange(len(ends_N), device=ends_N.device) <= queries_Q[:, None]) & (queries_Q[:, None] < ends_N)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (tree_mask := kwargs.pop("tree_mask", None)) is None:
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
