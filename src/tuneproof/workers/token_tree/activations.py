"""A cache of the linear layers' outputs while a batch was sampled. The trainer owns it, and `layers` fills it.

An on-policy update runs the same weights over the same tokens again. With the cache, its forward pass looks those
outputs up, and so the update costs little more than its backward pass. It is right only until the weights change.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ROOT = -1
"""Stands for the parent of a sequence's first token."""


class ActivationCache:
    """Each cached token has a slot, which is its row in the table of outputs that each call of a layer has.

    A slot is found by the token and its parent's slot. So it stands for a whole prefix, in whichever tree that occurs.
    """

    def __init__(self) -> None:
        self.replayed = 0
        """The number of tokens whose outputs were looked up. `clear` does not reset it."""
        self.clear()

    def clear(self, capacity: int = 0) -> None:
        """Forget everything, and make room for that many tokens. Those that come later are computed as usual."""
        self.capacity = capacity
        self.tables: dict[tuple[int, int], Tensor] = {}
        self.filled_rows: Counter[tuple[int, int]] = Counter()
        self._slots: dict[tuple[int | None, int], int] = {}

    def stop_recording(self) -> None:
        self.capacity = len(self._slots)

    def slots_of(self, ids: Sequence[int]) -> list[int | None]:
        """Return the slot of each token of a sequence, or None for one that is not cached."""
        slots: list[int | None] = [ROOT]
        for token in ids:
            slots.append(self._slots.get((slots[-1], token)))
        return slots[1:]

    def start_pass(self, tokens: Sequence[int], parents: Sequence[int], slots: list[int | None]) -> "CachedPass":
        """Prepare a pass over `tokens`, and append their slots to `slots`. A parent is an index into that list."""
        slots_before = len(self._slots)
        for token, parent in zip(tokens, parents, strict=True):
            parent_slot = ROOT if parent == ROOT else slots[parent]
            if parent_slot is not None and len(self._slots) < self.capacity:
                self._slots.setdefault((parent_slot, token), len(self._slots))
            slots.append(self._slots.get((parent_slot, token)))
        return CachedPass(self, slots[-len(tokens) :], slots_before)


class CachedPass:
    """For one forward pass, which rows are looked up (hits), computed (misses), and then stored."""

    def __init__(self, cache: ActivationCache, slots: Sequence[int | None], slots_before: int) -> None:
        hits = {row: slot for row, slot in enumerate(slots) if slot is not None and slot < slots_before}
        misses = [row for row in range(len(slots)) if row not in hits]
        # Two rows can have one slot, where one prompt is the start of another.
        to_store = {slots[row]: index for index, row in enumerate(misses) if slots[row] is not None}.values()
        self._cache, self._slots_before, self._row_count = cache, slots_before, len(slots)
        self._hit_rows, self._hit_slots, self._miss_rows, self._misses_to_store = (
            torch.tensor(list(indices), dtype=torch.long) for indices in (hits, hits.values(), misses, to_store)
        )
        self._calls: Counter[int] = Counter()
        self._uncounted_hits = len(hits)

    def output_of(self, weight: Tensor, inputs: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return what `compute(inputs)` would, for the layer with this weight, and compute only the misses."""
        cache = self._cache
        key = id(weight), self._calls[id(weight)]  # A layer can be called twice in a pass.
        self._calls[id(weight)] += 1
        if len(inputs) != self._row_count or cache.filled_rows[key] != self._slots_before:
            return compute(inputs)  # This call has, or once had, other rows than the tree's.
        if not len(self._hit_rows):
            output = computed = compute(inputs)
        elif not len(self._miss_rows):
            output = computed = cache.tables[key].index_select(0, self._hit_slots)
        else:
            output = inputs.new_empty(len(inputs), len(weight))
            computed = compute(inputs.index_select(0, self._miss_rows))
            output.index_copy_(0, self._hit_rows, cache.tables[key].index_select(0, self._hit_slots))
            output.index_copy_(0, self._miss_rows, computed)
        if len(self._misses_to_store):
            if key not in cache.tables:
                cache.tables[key] = inputs.new_empty(cache.capacity, len(weight))
            cache.filled_rows[key] += len(self._misses_to_store)
            new_rows = cache.tables[key][self._slots_before : cache.filled_rows[key]]
            torch.index_select(computed, 0, self._misses_to_store, out=new_rows)
        cache.replayed += self._uncounted_hits
        self._uncounted_hits = 0
        return output
