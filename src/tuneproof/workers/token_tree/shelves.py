"""Holds the keys and values of one stretch of several sequences, and attends to them, for lanes.py.

A shelf is written in place, where transformers' own cache copies all of itself for each token. A layer with a sliding
window keeps a ring of that many tokens. Shapes are as in attention.py, with N rows of a shelf and M lanes on a row.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.token_tree.attention import LayerMemory, window_of

HIDDEN = -1e30
"""The bias of a key that is not seen. It is finite, because a window may hide a whole row from a lane."""


class Shelf:
    """The rows in use are always the first ones."""

    def __init__(self, rows: int, capacity: int) -> None:
        self._rows, self._capacity = rows, capacity
        self.buffers: LayerMemory = {}
        self.spans: list[range] = []
        """The positions of the tokens that each row in use has been given."""

    def add(self, computed: LayerMemory, paths: Sequence[list[int]], spans: Sequence[range]) -> None:
        """Start a row for each path through a tree, with that span of it. `computed` is of that tree's nodes."""
        first, longest = len(self.spans), max(map(len, spans))
        nodes_by_size: dict[int, Tensor] = {}
        for layer, (keys, values) in computed.items():
            size = min(self._capacity, window_of(layer) or self._capacity)
            if layer not in self.buffers:  # Zeros, because a mask does not hide a NaN.
                shape = self._rows, keys.shape[1], size
                self.buffers[layer] = keys.new_zeros(*shape, keys.shape[3]), values.new_zeros(*shape, values.shape[3])
            if size not in nodes_by_size:
                parts = (path[span.start : span.stop] for path, span in zip(paths, spans, strict=True))
                rings = [_as_ring(part, min(size, longest)) for part in parts]
                nodes_by_size[size] = torch.tensor(rings, dtype=torch.long, device=keys.device)
            nodes_NK = nodes_by_size[size]
            for buffer, states in zip(self.buffers[layer], (keys, values), strict=True):
                gathered_GNKD = states[0].index_select(1, nodes_NK.flatten()).unflatten(1, nodes_NK.shape)
                buffer[first : first + len(paths), :, : nodes_NK.shape[1]] = gathered_GNKD.transpose(0, 1)
        self.spans += spans

    def rearrange(self, sources: list[int]) -> None:
        """Make row i a copy of row `sources[i]`, and free the rest. A row that stays where it is costs nothing."""
        if (moves := moves_to(sources)) and self.buffers:
            buffers = [buffer for pair in self.buffers.values() for buffer in pair]
            rows, moved = torch.tensor(moves, device=buffers[0].device).T
            longest = max(len(self.spans[source]) for _, source in moves)
            for buffer in buffers:
                filled = buffer[:, :, :longest]
                filled.index_copy_(0, rows, filled.index_select(0, moved))
        self.spans = [self.spans[source] for source in sources]


class Reading:
    """One step's attention to a shelf. Lane i reads row `owners[i]`, and its new token is at `positions_B[i]`.

    The lanes of a row are stacked as further queries, so that the row is read once for them all.
    """

    def __init__(self, shelf: Shelf, owners: Sequence[int], positions_B: Tensor) -> None:
        self._shelf, self._longest = shelf, max(map(len, shelf.spans))
        bounds = positions_B.new_tensor([[span.start, len(span)] for span in shelf.spans])
        self._starts_N1, self._lengths_N1 = bounds.split(1, 1)
        members: list[list[int]] = [[] for _ in shelf.spans]
        for lane, owner in enumerate(owners):
            members[owner].append(lane)
        width = max(map(len, members))
        lanes = [lane for row in members for lane in row + row[:1] * (width - len(row))]
        places = {lane: place for place, lane in enumerate(lanes)}
        self._is_in_order = lanes == list(range(len(owners)))
        self._lanes, self._places = (
            positions_B.new_tensor(each) for each in (lanes, [places[lane] for lane in sorted(places)])
        )
        self._positions_NM = positions_B[self._lanes].view(-1, width)
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def keys_and_values(self, layer: Any) -> tuple[Tensor, ...]:
        return tuple(buffer[: len(self._shelf.spans), :, : self._longest] for buffer in self._shelf.buffers[layer])

    def write(self, layer: Any, key: Tensor, value: Tensor) -> None:
        """Store the last token of each row."""
        keys, values = self.keys_and_values(layer)
        places = ((self._lengths_N1 - 1) % keys.shape[2])[:, None, :, None]
        for buffer, states in ((keys, key), (values, value)):
            buffer.scatter_(2, places.expand_as(states), states)

    def attend(self, layer: Any, query_BHD: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        """Return the attention to this shelf alone as [B, H, D], and the log of its softmax's sum as [B, H, 1]."""
        keys, values = self.keys_and_values(layer)
        (rows, width), groups = self._positions_NM.shape, keys.shape[1]
        queries = query_BHD if self._is_in_order else query_BHD.index_select(0, self._lanes)
        stacked = queries.reshape(rows, width, groups, -1, queries.shape[2]).transpose(1, 2).flatten(2, 3)
        bias = self._bias(window_of(layer), keys.shape[2], stacked.shape[2] // width)
        results = []
        for result in _attention_and_log_sum(stacked, keys, values, bias, scale):
            by_place = result.unflatten(2, (width, -1)).transpose(1, 2).reshape(rows * width, -1, result.shape[3])
            results.append(by_place if self._is_in_order else by_place.index_select(0, self._places))
        return results[0], results[1]

    def _bias(self, window: int | None, size: int, repeats: int) -> Tensor:
        if (window, repeats) not in self._biases:
            places_K = torch.arange(size, device=self._lanes.device)
            visible = (places_K < self._lengths_N1)[:, None]
            if window:
                last_N1 = self._lengths_N1 - 1
                held_NK = self._starts_N1 + last_N1 - (last_N1 - places_K) % size
                visible = visible & (held_NK[:, None] > self._positions_NM[:, :, None] - window)
                visible = visible.repeat_interleave(repeats, 1)
            self._biases[window, repeats] = torch.where(visible, 0.0, HIDDEN)[:, None]
        return self._biases[window, repeats]


def _attention_and_log_sum(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """torch's public attention does not return the sum, which joining parts needs."""
    if keys.is_cpu and keys.shape == values.shape:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, log_sum = flash(queries, keys, values, attn_mask=bias, scale=scale)
        return output, log_sum[..., None]
    return plain_attention_and_log_sum(queries, keys, values, bias, scale)


def plain_attention_and_log_sum(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    # In bf16, a score of 40 would be off by up to 0.125.
    if keys.is_cuda and keys.dtype != torch.float32:
        scores = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, torch.float32).unflatten(0, keys.shape[:2])
    else:
        with torch.autocast(keys.device.type, enabled=False):
            scores = queries.float() @ keys.float().mT
    scores = bias.add(scores, alpha=scale or keys.shape[3] ** -0.5)
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1, keepdim=True)


def moves_to(sources: list[int]) -> list[tuple[int, int]]:
    return [(row, source) for row, source in enumerate(sources) if row != source]


def _as_ring(path: list[int], size: int) -> list[int]:
    """Return a path's last nodes, each at its index modulo `size`. Unused places get node 0, which a mask hides."""
    if len(path) <= size:
        return path + [0] * (size - len(path))
    wrapped = len(path) - len(path) % size
    return path[wrapped:] + path[-size:wrapped]
