"""The key-value cache of decoding, in which each unfinished sequence has a lane of its own.

So a new token reads only its own sequence, and the cost of a step is linear in the batch. The lanes in use are always
the first ones. A layer with a sliding window keeps a ring of that many tokens. Shapes are as in attention.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.token_tree.attention import Attend, KeysAndValues, as_bias, attend_with_bias, window_of


class LaneCache:
    """It is written in place, where transformers' own cache copies all of itself for each token."""

    def __init__(self, lanes: int, capacity: int) -> None:
        self._lanes, self._capacity = lanes, capacity
        self._buffers: KeysAndValues = {}
        self.lengths: list[int] = []
        """Each lane in use holds a sequence of this many tokens."""

    def add(self, computed: KeysAndValues, paths: Sequence[list[int]]) -> None:
        """Start a lane for each path through a tree, given the keys and values of that tree's nodes."""
        first, longest = len(self.lengths), max(map(len, paths))
        nodes_by_size: dict[int, Tensor] = {}
        for layer, (keys, values) in computed.items():
            size = min(self._capacity, window_of(layer) or self._capacity)
            if layer not in self._buffers:  # Zeros, because a mask does not hide a NaN.
                shape = self._lanes, keys.shape[1], size
                self._buffers[layer] = keys.new_zeros(*shape, keys.shape[3]), values.new_zeros(*shape, values.shape[3])
            if size not in nodes_by_size:
                rings = [_as_ring(path, min(size, longest)) for path in paths]
                nodes_by_size[size] = torch.tensor(rings, device=keys.device)
            nodes_BK = nodes_by_size[size]
            for buffer, states in zip(self._buffers[layer], (keys, values), strict=True):
                gathered_GBKD = states[0].index_select(1, nodes_BK.flatten()).unflatten(1, nodes_BK.shape)
                buffer[first : first + len(paths), :, : nodes_BK.shape[1]] = gathered_GBKD.transpose(0, 1)
        self.lengths += map(len, paths)

    def rearrange(self, sources: list[int]) -> None:
        """Make lane i a copy of lane `sources[i]`, and free the rest. A lane that stays where it is costs nothing."""
        if moves := [(lane, source) for lane, source in enumerate(sources) if lane != source]:
            buffers = [buffer for pair in self._buffers.values() for buffer in pair]
            lanes, moved = torch.tensor(moves, device=buffers[0].device).T
            longest = max(self.lengths[source] for _, source in moves)
            for buffer in buffers:
                filled = buffer[:, :, :longest]
                filled[lanes] = filled[moved]
        self.lengths = [self.lengths[source] for source in sources]

    def next_token_attention(self, device: torch.device) -> Attend:
        """Make room for one more token in each lane, and return the attention of the pass over those tokens."""
        positions_B, lanes_B = torch.tensor([self.lengths, range(len(self.lengths))], device=device)
        self.lengths = [length + 1 for length in self.lengths]
        longest = max(self.lengths)
        places_and_biases: dict[int, tuple[Tensor, Tensor]] = {}

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = (buffer[: len(query), :, :longest] for buffer in self._buffers[layer])
            if (size := keys.shape[2]) not in places_and_biases:
                visible_BK = torch.arange(size, device=device) <= positions_B[:, None]
                places_and_biases[size] = positions_B % size, as_bias(visible_BK, keys.dtype)[:, None, None]
            places_B, bias = places_and_biases[size]
            keys[lanes_B, :, places_B], values[lanes_B, :, places_B] = key[:, :, 0], value[:, :, 0]
            return attend_with_bias(query, keys, values, bias, scale)

        return attend


def _as_ring(path: list[int], size: int) -> list[int]:
    """Return a path's last nodes, each at its position modulo `size`. Unused places get node 0, which a mask hides."""
    if len(path) <= size:
        return path + [0] * (size - len(path))
    wrapped = len(path) - len(path) % size
    return path[wrapped:] + path[-size:wrapped]
