"""Notes the few passages that share much of a held-out one's word order, for lookalikes.py and repeats.py.

Copies that each have their own signature, greeting or typing slip share too little to look alike, above all if they are
short. But they are an item's only neighbours, whereas rows of one topic or pattern have many.
"""

import math
from collections import defaultdict

import numpy as np

NEAR, CLOSE = 0.25, 0.5
"""Neighbours have the first share of their word pairs in common, and a close one has the second."""
FEWEST_PAIRS = 2
ODDS = 20
"""What neighbours share must be so unlikely to turn up in any row by chance, as it does where there are few words."""
MOST_NEIGHBOURS = 5


class Neighbours:
    def __init__(self, held_count: int, later_count: int) -> None:
        self._counts = np.zeros(held_count, int)
        self._found: dict[int, list[tuple[float, int]]] = defaultdict(list)
        self._least_surprise = math.log(ODDS * later_count)

    def note(
        self, held: np.ndarray, later: np.ndarray, pairs: np.ndarray, total: np.ndarray, weight: np.ndarray
    ) -> None:
        """Take in passages that share so many `pairs` of words, of a `total` in both, and terms of this `weight`."""
        nearness = 2 * pairs / total.clip(1)
        # This is roughly minus the log of the chance of these words, and of their order.
        surprise = weight / 1.5 + 2 * pairs
        near = np.flatnonzero((pairs >= FEWEST_PAIRS) & (nearness >= NEAR) & (surprise >= self._least_surprise))
        np.add.at(self._counts, held[near], 1)
        near = near[self._counts[held[near]] <= MOST_NEIGHBOURS]
        for place, *neighbour in zip(*(values[near].tolist() for values in (held, nearness, later)), strict=True):
            self._found[place].append(tuple(neighbour))

    def few(self, most: int) -> dict[int, list[int]]:
        """Map the place of each held-out passage with at `most` so many neighbours to them, the nearest first."""
        return {
            place: [passage for _, passage in sorted(found, reverse=True)]
            for place, found in sorted(self._found.items())
            if self._counts[place] <= min(most, MOST_NEIGHBOURS)
        }

    def has_a_close_one(self, place: int) -> bool:
        return max(self._found[place])[0] >= CLOSE
