"""Paired differences and their intervals."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

QUANTILE = 0.975


class Lift(NamedTuple):
    value: float
    low: float
    high: float


def paired_lift(differences: np.ndarray) -> Lift:
    """The mean of [seeds, items] score differences, with a 95% interval over items and, given several, seeds.

    The item term adds two imaginary items (Agresti and Min), a quarter each won and lost and half tied, so that a
    small or unanimous sample does not get an interval of no width. The seed term uses Student's t.
    """
    seeds, items = differences.shape
    by_item, weight = differences.mean(axis=0), items + 2
    centre = by_item.sum() / weight
    item_variance = ((np.square(by_item).sum() + 1) / weight - centre**2) / weight
    half_width = stdtrit(weight, QUANTILE) * np.sqrt(item_variance)
    if seeds > 1:
        seed_variance = differences.mean(axis=1).var(ddof=1) / seeds
        half_width = np.hypot(half_width, stdtrit(seeds - 1, QUANTILE) * np.sqrt(seed_variance))
    return Lift(float(by_item.mean()), float(max(centre - half_width, -1)), float(min(centre + half_width, 1)))
