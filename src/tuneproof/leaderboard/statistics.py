"""This module has the statistics that rows.py uses: paired intervals, an exact test, and shared ranks."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import bdtr, stdtrit

T = TypeVar("T")
QUANTILE, ALPHA = 0.975, 0.05
SMALL_SET = 50
"""Up to this many differing items, the exact test takes unequal differences too."""
LATTICE = 840
"""Differences are counted in 840ths, which is exact for right-or-wrong items and up to eight seeds."""


class Lift(NamedTuple):
    value: float
    low: float
    high: float
    p: float | None

    @property
    def is_significant(self) -> bool:
        return (self.low > 0 or self.high < 0) and (self.p is None or self.p < ALPHA)


def paired_lift(differences: np.ndarray) -> Lift:
    """Return the mean of [seeds, items] differences in score, with its 95% interval and its exact p."""
    return average_lift([differences], [1.0])._replace(p=exact_p(differences.mean(axis=0)))


def average_lift(tasks: Sequence[np.ndarray], weights: Sequence[float]) -> Lift:
    """Return the weighted mean of several tasks' [seeds, items] differences, with a 95% interval.

    The item term adds two imaginary items to each task (Agresti and Min: half an item won, half lost, one tied), so
    that a small or unanimous sample does not get an interval of no width. The seed term is the variance between the
    seeds' means, less the share that the item term already holds, under Student's t.
    """
    shares = np.divide(weights, sum(weights))
    seeds = len(tasks[0])
    value = centre = item_term = noise = 0.0
    for share, differences in zip(shares, tasks, strict=True):
        by_item, items = differences.mean(axis=0), differences.shape[1]
        shrunk = by_item.sum() / (items + 2)
        variance = ((np.square(by_item).sum() + 1) / (items + 2) - shrunk**2) / (items + 2)
        value += share * by_item.mean()
        centre += share * shrunk
        item_term += (share * stdtrit(items + 2, QUANTILE)) ** 2 * variance
        if seeds > 1 and items > 1:
            residuals = differences - by_item - differences.mean(axis=1, keepdims=True) + by_item.mean()
            noise += share**2 * np.square(residuals).sum() / (seeds - 1) / (items - 1) / items
    seed_term = 0.0
    if seeds > 1:
        by_seed = shares @ np.array([differences.mean(axis=1) for differences in tasks])
        seed_term = stdtrit(seeds - 1, QUANTILE) ** 2 * max(by_seed.var(ddof=1) - noise, 0) / seeds
    half_width = math.sqrt(item_term + seed_term)
    low, high = max(min(centre - half_width, value), -1), min(max(centre + half_width, value), 1)
    return Lift(float(value), float(low), float(high), None)


def exact_p(differences: np.ndarray) -> float | None:
    """Return the two-sided p over all ways to flip the differences' signs. For ±1 alone, this is McNemar's test.

    Return None for a large set of unequal differences, where the interval is to be trusted.
    """
    signed = np.rint(differences * LATTICE).astype(int)
    sizes = np.abs(signed[signed != 0])
    if len(set(sizes.tolist())) <= 1:
        return min(1.0, 2 * float(bdtr(min((signed > 0).sum(), (signed < 0).sum()), len(sizes), 0.5)))
    if len(sizes) > SMALL_SET:
        return None
    # This holds the chance of each total of the differences that come out positive.
    chances = np.zeros(sizes.sum() + 1)
    chances[0] = 1
    for size in sizes:
        chances = (chances + np.roll(chances, size)) / 2
    return min(1.0, 2 * float(chances[: (sizes.sum() - abs(signed.sum())) // 2 + 1].sum()))


def shared_ranks(best_first: Sequence[T], scores: Sequence[float], lift: Callable[[T, T], Lift | None]) -> list[int]:
    """Return the ranks. Runs share one so long as its best run is not significantly better than any of them.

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
