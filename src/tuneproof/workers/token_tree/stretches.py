"""The recurrence of one pass over a token tree, in which a node's state comes from its ancestors alone.

A convolution gathers each node's nearest ancestors. For the delta rule, the tree is cut into stretches without
branches. Each starts from the state in which an earlier one ended, and those that can run together are one batch of the
model's own kernel. Shapes are as in recurrence.py.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tuneproof.workers.token_tree.activations import ROOT
from tuneproof.workers.token_tree.attention import LayerMemory
from tuneproof.workers.token_tree.recurrence import RuleInputs

SHORTEST_SHARED = 16
"""A state is large, so a fork gets one only after this many nodes. Otherwise each branch runs those nodes again."""
CHUNK = 64
"""The kernel pads each stretch to a multiple of its chunk, which only on a CPU may be shorter than this."""


class Batch(NamedTuple):
    starts: list[int]
    """For each stretch, the node whose state it starts from, or ROOT for that of the prefix."""
    stretches: list[list[int]]


class TreeRecurrence:
    """It computes the nodes from `first` on. `earlier` has the state after those before, which have no branches.

    If `kept` is a dict, it gets the state at each of the `ends`.
    """

    def __init__(
        self, parents: list[int], first: int, ends: list[int], earlier: LayerMemory, kept: LayerMemory | None
    ) -> None:
        # From here on, nodes are counted from `first`, and the prefix's last node is ROOT.
        self._parents = [parent - first for parent in parents[first:]]
        self._ends = [end - first for end in ends] if kept is not None else []
        self._earlier, self._kept = earlier, kept
        self._windows: dict[int, Tensor] = {}

    def convolve(self, convolution: nn.Conv1d, inputs_BQC: Tensor) -> Tensor:
        self._layer, weights_WC = convolution, convolution.weight[:, 0].T
        width, inputs_QC = len(weights_WC), inputs_BQC[0]
        (before,) = self._earlier.get(convolution) or [inputs_QC.new_zeros(1, width - 1, inputs_QC.shape[1])]
        extended, windows_WQ = torch.cat([before[0], inputs_QC]), self._windows_of(width, inputs_QC.device)
        if self._kept is not None:
            self._kept[convolution] = (extended[windows_WQ[1:, self._ends].T],)
        output_QC = inputs_QC * weights_WC[-1]
        for places_Q, weights_C in zip(windows_WQ[:-1], weights_WC, strict=False):
            output_QC = output_QC.addcmul(extended.index_select(0, places_Q), weights_C)
        return output_QC[None]

    def _windows_of(self, width: int, device: torch.device) -> Tensor:
        """Return for each node the places of its ancestors and itself, after `width - 1` places for the prefix."""
        if width not in self._windows:
            windows = {ROOT: list(range(-width, 0))}
            for node, parent in enumerate(self._parents):
                windows[node] = [*windows[parent][1:], node]
            self._windows[width] = torch.tensor(list(windows.values())[1:], device=device).T + width - 1
        return self._windows[width]

    def apply_rule(self, rule: Callable[..., tuple[Tensor, Tensor]], inputs: RuleInputs) -> Tensor:
        name, (_, _, heads, width) = (self._layer, "state"), inputs.value.shape
        zeros = inputs.value.new_zeros(1, heads, inputs.key.shape[3], width, dtype=torch.float32)
        states = {ROOT: self._earlier.get(name, [zeros])[0][0]}
        nodes, places = self._gathers
        sizes = [len(batch.stretches) * len(batch.stretches[0]) for batch in self._batches]
        # Stretches are padded with a node of zeros, which leaves the state as it is.
        gathered = [pad(part[0], (0, 0) * (part.dim() - 2) + (0, 1)).index_select(0, nodes) for part in inputs]
        outputs = []
        for batch, *parts in zip(self._batches, *(part.split(sizes) for part in gathered), strict=True):
            query, key, value, g, beta = (part.unflatten(0, (len(batch.stretches), -1)) for part in parts)
            initial = torch.stack([states[start] for start in batch.starts])
            chunk = min(CHUNK, query.shape[1]) if query.is_cpu else CHUNK
            output, final = rule(query, key, value, g=g, beta=beta, initial_state=initial, chunk_size=chunk)
            outputs.append(output.flatten(0, 1))
            states.update(zip((stretch[-1] for stretch in batch.stretches), final, strict=True))
        if self._kept is not None:
            self._kept[name] = (torch.stack([states[end] for end in self._ends]),)
        return torch.cat(outputs).index_select(0, places)[None]

    @cached_property
    def _gathers(self) -> tuple[Tensor, Tensor]:
        """The nodes of all batches' padded stretches, one after another, and each node's place among them."""
        count, device, nodes = len(self._parents), self._layer.weight.device, []
        for batch in self._batches:
            for stretch in batch.stretches:
                nodes += stretch + [count] * (len(batch.stretches[0]) - len(stretch))
        places = {node: place for place, node in enumerate(nodes)}
        return torch.tensor(nodes, device=device), torch.tensor([places[node] for node in range(count)], device=device)

    @cached_property
    def _batches(self) -> list[Batch]:
        """The batches, in an order in which they can run. A batch's longest stretch comes first."""
        children, wanted = Counter(self._parents), set(self._ends)
        levels, lengths = {ROOT: 0}, {ROOT: 0}  # A node's length is that of its stretch so far, or 0 if it ends one.
        found: dict[tuple[int, int], list[tuple[int, list[int]]]] = defaultdict(list)
        for node, parent in enumerate(self._parents):
            length = lengths[node] = lengths[parent] + 1
            if not children[node] or node in wanted or (children[node] > 1 and length >= SHORTEST_SHARED):
                stretch, start = [], node
                for _ in range(length):
                    stretch.append(start)
                    start = self._parents[start]
                levels[node], lengths[node] = levels[start] + 1, 0
                # Within a batch, no stretch is padded to more than twice its length, unless all are short.
                found[levels[node], max(length, SHORTEST_SHARED).bit_length()].append((start, stretch[::-1]))
        ordered = (sorted(found[key], key=lambda pair: -len(pair[1])) for key in sorted(found))
        return [Batch([start for start, _ in pairs], [stretch for _, stretch in pairs]) for pairs in ordered]
