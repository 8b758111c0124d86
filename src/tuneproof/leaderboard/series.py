"""One run on one task, over its seeds: the unit that is compared and ranked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from tuneproof.leaderboard.records import ManifestEntry, Record
from tuneproof.leaderboard.statistics import Lift
from tuneproof.storage import digest

T = TypeVar("T")


@dataclass
class Series:
    entry: ManifestEntry
    planned: int = 0
    rejected: int = 0
    setup: str = ""
    """Names the test set and the way of evaluating. Only equal setups are compared."""
    scores: dict[int | None, np.ndarray] = field(default_factory=dict)
    """By seed, each item's score."""
    records: dict[str, Record] = field(default_factory=dict)
    """By file name, without their items."""

    def add(self, entry: ManifestEntry, name: str, record: Record) -> None:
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


def shared_ranks(best_first: Sequence[T], scores: Sequence[float], lift: Callable[[T, T], Lift | None]) -> list[int]:
    """Runs share a rank so long as its best run is not significantly better than any of them.

    Ties are not transitive, so a boundary may have to part two tied runs. It goes where the scores are furthest apart.
    """
    ranks: list[int] = []
    while (leader := len(ranks)) < len(best_first):
        leads = ((place, lift(best_first[leader], best_first[place])) for place in range(leader + 1, len(best_first)))
        beaten = next((place for place, lead in leads if lead and lead.is_significant), None)
        if beaten is None:
            end = len(best_first)
        else:
            end = max(range(beaten, leader, -1), key=lambda place: scores[place - 1] - scores[place])
        ranks += [leader + 1] * (end - leader)
    return ranks
