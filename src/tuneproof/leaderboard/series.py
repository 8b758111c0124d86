"""One run on one task, over its seeds: the unit that is compared and ranked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product, starmap
from typing import TypeVar

import numpy as np

from tuneproof.leaderboard.records import Entry, Record
from tuneproof.leaderboard.statistics import Lift
from tuneproof.storage import digest

T = TypeVar("T")
NEIGHBOURS = 10
"""How many runs on each side of a boundary are compared, so that the work stays linear in the runs."""


@dataclass
class Series:
    entry: Entry
    planned: int = 0
    rejected: int = 0
    setup: str = ""
    """Names the test set and the way of evaluating. Only equal setups are compared."""
    scores: dict[int | None, np.ndarray] = field(default_factory=dict)
    """By seed, each item's score."""
    records: dict[str, Record] = field(default_factory=dict)
    """By file name, without their items."""

    def add(self, entry: Entry, name: str, record: Record) -> None:
        assert record.scores
        items, recipe = record.scores.items, record.recipes["eval"]
        self.setup = digest({key: value for key, value in recipe.items() if key not in ("model", "train")})
        self.scores[entry.label.seed] = np.array([items[key] for key in sorted(items)])
        self.records[name] = record.model_copy(update={"scores": record.scores.model_copy(update={"items": {}})})

    @property
    def score(self) -> float:
        return float(np.mean(list(self.scores.values())))

    @property
    def seeds(self) -> list[int]:
        return [seed for seed in self.scores if seed is not None]

    @property
    def is_ranked(self) -> bool:
        """Ranking the seeds that survived would favour a recipe that often fails."""
        return self.entry.role == "ranked" and len(self.scores) == self.planned

    def minus(self, other: "Series | None") -> np.ndarray | None:
        """[seeds, items]: each seed against the same seed of `other`. An untrained run stands against all."""
        if other is None or other.setup != self.setup:
            return None
        seeds = [seed for seed in (other if None in self.scores else self).scores if {seed, None} & other.scores.keys()]
        return np.array([self._at(seed) - other._at(seed) for seed in seeds]) if seeds else None

    def _at(self, seed: int | None) -> np.ndarray:
        return self.scores[None if None in self.scores else seed]


def shared_ranks(best_first: Sequence[T], lift: Callable[[T, T], Lift | None]) -> list[int]:
    """A new rank starts only where each run above is significantly better than each run below."""

    @cache
    def is_better(above: int, below: int) -> bool:
        lead = lift(best_first[above], best_first[below])
        return lead is None or lead.is_significant

    ranks: list[int] = []
    for place in range(len(best_first)):
        # The nearest pairs come first, and mostly settle it.
        pairs = product(range(place)[::-1][:NEIGHBOURS], range(place, len(best_first))[:NEIGHBOURS])
        ranks.append(place + 1 if all(starmap(is_better, pairs)) else ranks[-1])
    return ranks
