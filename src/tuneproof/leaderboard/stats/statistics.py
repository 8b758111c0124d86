"""The model of items and seeds, on arrays of item scores, for comparisons.py. docs/statistics.md explains it.

Items and seeds are crossed random effects. So a difference between two runs is uncertain because another test set
would have other items, and because another seed would train another adapter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, chdtrc, ndtri, stdtrit

ALPHA = 0.05
POOL_WEIGHT = 0.75
"""Where similar runs show how much seeds vary, they have this much say in a pair's seed variance."""
UNLIKE_THE_POOL = 10
"""A pair keeps its own seed variance if one of its runs varies this many times as much as the pool."""
COLLAPSE_SD = 0.15
"""Seeds vary less than this unless some collapse, for which no interval can allow."""
SMALL_SET = 50
"""Up to this many differing items, the exact test takes unequal differences too."""
LATTICE = 840
"""Differences are counted in 840ths of the largest, which is exact for right-or-wrong items and up to eight seeds."""
FEW_ITEMS = 20
"""Up to this many items, graded scores get the same imaginary items as right-or-wrong ones."""
ROUNDING = 1e-9
"""Differences that are closer than this are equal."""
SEEDS_ALPHA, SEEDS_GAP = 0.01, 0.1
POWER_FACTOR = 1.43
"""A true difference of this many half-widths is found four times in five: (1.96 + 0.84) / 1.96."""
MOST_SEEDS, GROWTHS = 20, 1.1 ** np.arange(73)
"""To settle a comparison, up to this many seeds are tried, and up to about a thousand times the items."""

Scores = Sequence[np.ndarray]
"""A run's [seeds, items] scores on each of some tasks. A run without seeds has one row."""


class SampleSize(NamedTuple):
    items: int
    seeds: int


class Lift(NamedTuple):
    value: float
    low: float
    high: float
    p: float | None

    @property
    def is_significant(self) -> bool:
        return self.low > 0 or self.high < 0

    def among(self, count: int) -> "Lift":
        """Widen the interval so that, of `count` such lifts, all stay on the right side of one end 95% of the time."""
        factor = ndtri(ALPHA / max(count, 2)) / ndtri(ALPHA / 2)
        low, high = (self.value + factor * (end - self.value) for end in (self.low, self.high))
        return self._replace(low=low, high=high) if count > 2 else self


class SeedVariance(NamedTuple):
    """How much a run's score varies from seed to seed."""

    total: float
    noise: float
    """The part of the total that chance on single items explains."""
    degrees: int


class Difference:
    """One run's score minus another's, on one task or on the weighted mean of several.

    >>> Difference([trained], [base]).lift()

    `pool` holds the seed variances of other, similar runs. `is_paired` says that one run builds on the other, or both
    on a third, so that a seed's luck is shared.
    `shared[i, j]` counts the items that tasks i and j have in common. By default, they have none.
    `steps` gives each task with a metric of classes a further imaginary item, which moves its score by so much.
    """

    def __init__(
        self,
        ours: Scores,
        theirs: Scores,
        weights: Sequence[float] = (1,),
        shared: np.ndarray | None = None,
        pool: Sequence[SeedVariance] = (),
        is_paired: bool = False,
        steps: Sequence[float] = (0,),
    ) -> None:
        self.tasks = [our - their for our, their in zip(ours, theirs, strict=True)]
        self.seeds, self._is_paired = max(map(len, self.tasks)), is_paired
        shares, items = np.divide(weights, sum(weights)), np.array([task.shape[1] for task in self.tasks])
        means, centres, errors = np.transpose([_item_estimate(task) for task in self.tasks])
        self.value, self._centre = float(shares @ means), float(shares @ centres)
        # An item that two tasks share is taken to move both alike, which is the worst case.
        correlation = np.eye(len(items)) if shared is None else shared / np.sqrt(np.outer(items, items))
        by_task = shares * np.hypot(errors, steps) * _quantile(items + 2)
        self._item_term = float(by_task @ correlation @ by_task)

        sides = [self.tasks] if is_paired else [ours, theirs]
        self._own = [variance for side in sides if (variance := seed_variance(side, weights))]
        self._seed_term = _seed_term(self._own, pool) if self._own else None

    def lift(self) -> Lift:
        """Return the mean with its 95% interval, which includes 0 wherever the exact test cannot rule that out."""
        half_width = float(self._half_width(1, self.seeds))
        low = max(min(self._centre - half_width, self.value), -1)
        high = min(max(self._centre + half_width, self.value), 1)
        p = exact_p(self.tasks[0].mean(axis=0)) if len(self.tasks) == 1 else None
        if p is not None and p >= ALPHA:
            low, high = min(low, 0), max(high, 0)
        return Lift(self.value, float(low), float(high), p)

    def sample_to_show(self, gap: float) -> SampleSize | None:
        """Return the smallest evaluation of one task, by items times seeds, that would likely show a gap of this size.

        With one seed nothing is known of seed variance, so only the items grow.
        """
        items, sizes = self.tasks[0].shape[1], []
        for seeds in range(self.seeds, max(self.seeds, MOST_SEEDS if self._own else 1) + 1):
            growths = GROWTHS[seeds == self.seeds :]
            if len(enough := growths[self._half_width(growths, seeds) * POWER_FACTOR <= gap]):
                sizes.append(SampleSize(items if enough[0] == 1 else round_up(items * enough[0]), seeds))
        return min(sizes, key=math.prod, default=None)

    def _half_width(self, growth: float | np.ndarray, seeds: int) -> np.ndarray:
        """Return the interval's half-width with `growth` times the items, and with this many seeds."""
        squared = self._item_term / np.asarray(growth)
        if self._seed_term:
            variance, degrees = self._seed_term
            scale = _quantile(degrees * (seeds - 1) / (self.seeds - 1)) ** 2 / seeds
            # With so few degrees of freedom, t allows for seeds that would vary more than any that do not collapse.
            ceiling = ndtri(ALPHA / 2) ** 2 * max(variance, COLLAPSE_SD**2) / seeds
            squared = squared + min(scale * variance, ceiling)
            if self._is_paired:  # One variance is too often taken for noise, so the seeds' t interval is a floor.
                total = variance + (self._own[0].total - variance) / growth
                squared = np.maximum(squared, np.minimum(scale * total, ceiling))
        return np.sqrt(squared)


def paired_lift(differences: np.ndarray) -> Lift:
    """Return the mean of one task's [seeds, items] differences in score, with its 95% interval and its exact p."""
    return Difference([differences], [np.zeros((1, differences.shape[1]))]).lift()


def score_interval(scores: np.ndarray, step: float = 0) -> tuple[float, float]:
    """Return the 95% interval of the mean of one run's [seeds, items] scores. `step` is as for a `Difference`.

    It is Agresti and Coull's, with two imaginary items right and two wrong, and the seeds add what they add to a lift.
    """
    padded, z = np.append(scores.mean(axis=0), [0, 0, 1, 1]), ndtri(1 - ALPHA / 2)
    squared = z**2 * (padded.var() / len(padded) + step**2)
    if own := seed_variance([scores]):
        variance, degrees = _seed_term([own], ())
        squared += min(_quantile(degrees) ** 2 * variance, z**2 * max(variance, COLLAPSE_SD**2)) / len(scores)
    centre, half_width = float(padded.mean()), math.sqrt(squared)
    return max(centre - half_width, 0.0), min(centre + half_width, 1.0)


def seed_variance(tasks: Scores, weights: Sequence[float] = (1,)) -> SeedVariance | None:
    """Return the variance between the seeds' weighted means, or None for one seed. One row counts for every seed."""
    if (seeds := max(map(len, tasks))) == 1:
        return None
    shares = np.divide(weights, sum(weights))
    by_seed, noise = np.zeros(seeds), 0.0
    for share, task in zip(shares, tasks, strict=True):
        by_seed += share * task.mean(axis=1)
        if (items := task.shape[1]) > 1:
            noise += share**2 * (task - task.mean(axis=0)).var(axis=1, ddof=1).sum() / (seeds - 1) / items
    return SeedVariance(float(by_seed.var(ddof=1)), float(noise), seeds - 1)


def _seed_term(own: Sequence[SeedVariance], pool: Sequence[SeedVariance]) -> tuple[float, float]:
    """Return a difference's seed variance beyond the items' noise, and Satterthwaite's degrees of freedom for it."""
    variance, degrees = sum(max(run.total - run.noise, 0) for run in own), min(run.degrees for run in own)
    pooled = SeedVariance(*np.mean(pool, axis=0)) if pool and len(own) == 2 else None
    if pooled is None or max(run.total for run in own) > UNLIKE_THE_POOL * pooled.total:
        return variance, degrees
    ours, theirs = (1 - POOL_WEIGHT) * variance, POOL_WEIGHT * 2 * max(pooled.total - pooled.noise, 0)
    spread = ours**2 / degrees + theirs**2 / (pooled.degrees * len(pool))
    return ours + theirs, (ours + theirs) ** 2 / spread if spread else degrees


def _quantile(degrees: float | np.ndarray) -> np.ndarray:
    return np.asarray(stdtrit(degrees, 1 - ALPHA / 2))


def round_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return int(math.ceil(count / unit) * unit)


def _item_estimate(differences: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of [seeds, items] differences, and then the centre and the standard error of its interval.

    Two imaginary items are added (Agresti and Min: half an item won, half lost, one tied), so that a small or
    unanimous sample does not get an interval of no width. For graded scores they are drawn in towards the mean.
    """
    by_item = differences.mean(axis=0)
    mean, count = float(by_item.mean()), len(by_item) + 2
    size = _imaginary_size(differences, by_item)
    shift = -2 * size * mean / count
    squares = np.square(by_item - mean).sum() + size**2 * (1 + 2 * mean**2)
    return mean, mean + shift, math.sqrt((squares / count - shift**2) / count)


def _imaginary_size(differences: np.ndarray, by_item: np.ndarray) -> float:
    """Return how large an unseen difference may be: 1 for right-or-wrong items, and else as large as those seen.

    A small test set, or a handful of partial differences, says little about that, so there the size rises to 1.
    """
    sizes = np.abs(differences)
    partial = np.count_nonzero(((sizes > ROUNDING) & (sizes < 1 - ROUNDING)).any(axis=0))
    seen = float(min(np.abs(by_item).max(), np.ptp(by_item)))
    return min(1.0, seen + 2 / partial**2 + (FEW_ITEMS / len(by_item)) ** 2) if partial and seen > ROUNDING else 1.0


def exact_p(differences: np.ndarray) -> float | None:
    """Return the two-sided p over all ways to flip the differences' signs. For ±1 alone, this is McNemar's test.

    Return None for a large set of unequal differences, where the interval is to be trusted.
    """
    if (largest := np.abs(differences).max()) < ROUNDING:
        return 1.0
    signed = np.rint(differences / largest * LATTICE).astype(int)
    sizes = np.abs(signed[signed != 0])
    if sizes.min() == LATTICE:
        return min(1.0, 2 * float(bdtr(min((signed > 0).sum(), (signed < 0).sum()), len(sizes), 0.5)))
    if len(sizes) > SMALL_SET:
        return None
    # This holds the chance of each total of the differences that come out positive, in their common unit.
    signed //= np.gcd.reduce(sizes)
    chances = np.zeros(np.abs(signed).sum() + 1)
    chances[0] = 1
    for size in np.abs(signed[signed != 0]):
        chances = (chances + np.roll(chances, size)) / 2
    return min(1.0, 2 * float(chances[: (len(chances) - 1 - abs(signed.sum())) // 2 + 1].sum()))


def seeds_disagree(scores: np.ndarray) -> bool:
    """Tell whether the seeds of these [seeds, items] scores differ by more than chance, and by enough to matter.

    Chance is judged by Cochran's Q, which takes graded scores too. A large test set would show any difference, so the
    worst seed must also be SEEDS_GAP below the best, or have under half its score.
    """
    seeds, items = scores.shape
    by_seed = scores.mean(axis=1)
    if np.ptp(by_seed) < SEEDS_GAP - ROUNDING and by_seed.min() >= by_seed.max() / 2:
        return False
    q = items * (seeds - 1) * by_seed.var() / scores.var(axis=0).mean()
    return bool(chdtrc(seeds - 1, q) < SEEDS_ALPHA)
