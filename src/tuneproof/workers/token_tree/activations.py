"""The outputs of the linear layers while a batch was sampled.

An on-policy update runs the same weights over the same tokens again. With the tape, its forward pass looks those
products up, and so costs little more than the backward pass. It is right only until the weights change.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ROOT = -1
Product = Callable[[Tensor], Tensor]


class ActivationCache:
    def __init__(self) -> None:
        self.replayed = 0
        """Tokens whose products were looked up, ever."""
        self.clear()

    def clear(self, capacity: int = 0) -> None:
        """Makes room for that many tokens. Those that come later are computed as usual."""
        self._capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}
        self._outputs: dict[tuple[int, int], Tensor] = {}
        self._filled: Counter[tuple[int, int]] = Counter()

    def stop_recording(self) -> None:
        self._capacity = len(self._slots)

    def visit(self, tokens: Sequence[int], parents: Sequence[int], first: int, slots: list[int | None]) -> "Visit":
        """For a pass over a tree's nodes from `first` on. `slots` holds those of the tree's nodes, and is extended."""
        size = len(self._slots)
        for node in range(len(slots), len(tokens)):
            key = ROOT if parents[node] == ROOT else slots[parents[node]], tokens[node]
            if key[0] is not None and node >= first and len(self._slots) < self._capacity:
                self._slots.setdefault(key, len(self._slots))  # type: ignore[arg-type]
            slots.append(self._slots.get(key))  # type: ignore[arg-type]
        return Visit(self, slots[first:], size)


class Visit:
    def __init__(self, activations: ActivationCache, slots: Sequence[int | None], size: int) -> None:
        known = {row: slot for row, slot in enumerate(slots) if slot is not None and slot < size}
        missing = [row for row in range(len(slots)) if row not in known]
        new = [place for place, row in enumerate(missing) if slots[row] is not None]
        self._tape, self._size, self._count = activations, size, len(slots)
        self._known, self._slots, self._missing, self._new = (
            torch.tensor(list(one), dtype=torch.long) for one in (known, known.values(), missing, new)
        )
        self._calls: Counter[int] = Counter()
        self._has_counted = False

    def product(self, weight: Tensor, rows: Tensor, compute: Product) -> Tensor:
        """What `compute(rows)` gives. A layer can be used twice in a pass, or on other rows than the tree's."""
        activations, key = self._tape, (id(weight), self._calls[id(weight)])
        self._calls[id(weight)] += 1
        if len(rows) != self._count or activations._filled[key] != self._size:
            return compute(rows)
        if not len(self._known):
            output = fresh = compute(rows)
        elif not len(self._missing):
            output = fresh = activations._outputs[key].index_select(0, self._slots)
        else:
            output = rows.new_empty(len(rows), len(weight))
            output[self._known] = activations._outputs[key][self._slots]
            output[self._missing] = fresh = compute(rows[self._missing])
        if len(self._new):
            if key not in activations._outputs:
                activations._outputs[key] = rows.new_empty(activations._capacity, len(weight))
            activations._filled[key] += len(self._new)
            torch.index_select(
                fresh, 0, self._new, out=activations._outputs[key][self._size : activations._filled[key]]
            )
        activations.replayed += 0 if self._has_counted else len(self._known)
        self._has_counted = True
        return output
