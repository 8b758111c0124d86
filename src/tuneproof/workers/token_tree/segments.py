"""Attention on a token tree, in which a node sees only its ancestors, at a cost that is linear in the tree's size.

One dense mask would make it quadratic. So the nodes are cut into segments of neighbours, and each segment is given just
the keys that one of its nodes can see. A long answer is a segment without branches, which needs no mask at all.
Shapes are as in attention.py.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tuneproof.workers.token_tree.activations import ROOT
from tuneproof.workers.token_tree.attention import LayerMemory, as_bias, attend_with_bias, window_of

SEGMENT = {"cpu": 128, "cuda": 512}
"""A segment with a mask has about this many nodes, or more if they have many ancestors."""


class Segment(NamedTuple):
    nodes: range
    keys: Tensor
    """The ancestors that one of its nodes can see, and then its own nodes."""
    bias: Tensor | None
    """It is None where each node sees all the keys up to its own."""


class TreeAttention:
    """The attention of one pass over a tree's nodes from `first` on. `earlier` has the keys of those before.

    Each node's descendants must follow it without a gap. If `kept` is a dict, it gets the keys and values of all nodes.
    """

    def __init__(
        self, parents: list[int], depths: list[int], first: int, earlier: LayerMemory, kept: LayerMemory | None
    ) -> None:
        self._parents, self._depths, self._first, self._earlier, self._kept = parents, depths, first, earlier, kept
        self._layouts: dict[tuple[int | None, int], tuple[list[Segment], Tensor]] = {}
        self._greatest_depth = max(depths)
        self._ends = list(range(1, len(parents) + 1))  # Node i and its descendants are `range(i, ends[i])`.
        for node in reversed(range(len(parents))):
            if (parent := parents[node]) != ROOT:
                self._ends[parent] = max(self._ends[parent], self._ends[node])

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self._first:
            key, value = (torch.cat(pair, 2) for pair in zip(self._earlier[layer], (key, value), strict=True))
        if self._kept is not None:
            self._kept[layer] = key, value
        repeats = query.shape[1] // key.shape[1]
        segments, key_nodes = self._layout(window_of(layer), repeats, value)
        # One gather serves all segments, because the gradient of each gather is as large as the tree.
        lengths = [len(segment.keys) for segment in segments]
        keys, values = (states.index_select(2, key_nodes).split(lengths, 2) for states in (key, value))
        queries = query.split([len(segment.nodes) for segment in segments], 2)
        outputs = [
            _attend_causally(q, k, v, scale) if segment.bias is None else attend_with_bias(q, k, v, segment.bias, scale)
            for segment, q, k, v in zip(segments, queries, keys, values, strict=True)
        ]
        return torch.cat(outputs, 2)

    def _layout(self, window: int | None, repeats: int, like: Tensor) -> tuple[list[Segment], Tensor]:
        """Return the segments, and all their keys' nodes. They are worked out once for all layers of a kind."""
        if window and window > self._greatest_depth:
            window = None
        if (window, repeats) not in self._layouts:
            ends, depths = torch.tensor([self._ends, self._depths], device=like.device)
            segments = []
            for nodes, is_causal in self._cut(window, SEGMENT[like.device.type]):
                keys_K, bias = ends.new_tensor([*self._ancestors(nodes.start), *nodes]), None
                if not is_causal:
                    queries_Q1 = keys_K[-len(nodes) :, None]
                    visible_QK = (keys_K <= queries_Q1) & (queries_Q1 < ends[keys_K])
                    if window:
                        visible_QK &= depths[keys_K] > depths[queries_Q1] - window
                        is_seen_K = visible_QK.any(0)
                        keys_K, visible_QK = keys_K[is_seen_K], visible_QK[:, is_seen_K]
                    bias = as_bias(visible_QK, like.dtype).repeat(repeats, 1)
                segments.append(Segment(nodes, keys_K, bias))
            self._layouts[window, repeats] = segments, torch.cat([segment.keys for segment in segments])
        return self._layouts[window, repeats]

    def _cut(self, window: int | None, size: int) -> Iterator[tuple[range, bool]]:
        """Yield the nodes of each segment, and whether it can do without a mask."""
        count = len(self._parents)
        forks = [node for node in range(self._first + 1, count) if self._parents[node] != node - 1]
        chains = [range(start, stop) for start, stop in pairwise([self._first, *forks, count])]
        # The causal kernel computes the ancestors' rows too, which pays if the chain has more nodes than ancestors.
        causal = [chain for chain in chains if not window and len(chain) >= max(size, self._depths[chain.start])]
        start = self._first
        for chain in [*causal, range(count, count)]:
            while start < chain.start:
                seen = min(self._depths[start], window or count)
                stop = min(start + max(size, seen // 2), chain.start)
                yield range(start, stop), False
                start = stop
            if chain:
                yield chain, True
            start = chain.stop

    def _ancestors(self, node: int) -> list[int]:
        ancestors = []
        while (node := self._parents[node]) != ROOT:
            ancestors.append(node)
        return ancestors[::-1]


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The queries belong to the last keys. torch's causal kernels want one for each key, so the others get zeros."""
    ancestors, repeats = key.shape[2] - query.shape[2], query.shape[1] // key.shape[1]
    if query.is_cuda:  # Of CUDA's kernels, those that take grouped keys do not take fp32.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    padded = pad(query, (0, 0, ancestors, 0))
    output = scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale, enable_gqa=query.is_cpu)
    return output[:, :, ancestors:]
