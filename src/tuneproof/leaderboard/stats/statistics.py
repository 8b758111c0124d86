"""The leaderboard's statistics, on arrays of item scores: paired intervals, an exact test, and ranks.

docs/statistics.md explains them, with the figures that benchmarks/simulations.py measures.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, chdtrc, nctdtrit, ndtri, stdtrit

ALPHA = 0.05
SMALL_SET = 50
"""Up to this many differing items, the exact test takes unequal differences too."""
LATTICE = 840
"""Differences are counted in 840ths of the largest, which is exact for right-or-wrong items and up to eight seeds."""
FEW_ITEMS = 20
"""Up to this many items, graded scores get the same imaginary items as right-or-wrong ones."""
ROUNDING = 1e-9
"""Differences that are closer than this are equal."""
SEEDS_ALPHA, SEEDS_GAP = 0.01, 0.1
COLLAPSE_SD = 0.15
"""Seeds that spread more than this, beyond the items' noise, include one that collapsed."""
MOST_LUCK = 0.2
"""A sweep with one seed cannot tell luck from settings. No more than this much of a score is put down to luck."""
NEIGHBOURS = 20
"""A run is checked for ties with this many runs above it, which keeps the work linear in the number of runs."""
POWER_FACTOR = 1.43
"""A true difference of this many 95% margins is found four times in five: (1.96 + 0.84) / 1.96."""
MOST_SEEDS, GROWTHS = 20, [1.1**step for step in range(73)]
"""To settle a tie, up to this many seeds are tried, and up to about a thousand times the items."""
FEWEST_FLIPS = math.ceil(1 - math.log2(ALPHA))
"""The exact test cannot show a difference on fewer items than this."""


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


class Luck(NamedTuple):
    """The sweeps that chose either side of a comparison, and so favoured lucky seeds."""

    choices: int = 1
    """The number of ways in which those that could pick lucky seeds could have ended."""
    margin: float = 0.0
    """With one seed, this stands in for the interval's seed term. It comes from `luck_margin`."""
    item_choices: int = 1
    """The number of ways for the choices that were made on the very items that are now compared."""


NO_LUCK = Luck()


class SeedVariance(NamedTuple):
    """An estimate of how much a mean score, or a difference of two, varies from seed to seed."""

    total: float
    noise: float
    """The items alone explain this much of the total."""
    degrees: int


class Difference:
    """The weighted mean of several tasks' [seeds, items] differences in score between two runs.

    `shared[i, j]` counts the items that tasks i and j have in common. By default, they have none.
    `trained` says how many of the two runs have seeds of their own.

    >>> Difference([trained - base]).lift()
    """

    def __init__(
        self,
        tasks: Sequence[np.ndarray],
        weights: Sequence[float] = (1,),
        shared: np.ndarray | None = None,
        luck: Luck = NO_LUCK,
        trained: int = 1,
    ) -> None:
        self.tasks, self.luck, self.trained, self.seeds = tasks, luck, trained, max(map(len, tasks))
        shares, items = np.divide(weights, sum(weights)), np.array([task.shape[1] for task in tasks])
        means, centres, errors = np.transpose([_item_estimate(task) for task in tasks])
        self.value, self._centre = float(shares @ means), float(shares @ centres)
        self._item_errors, self._item_degrees = shares * errors, (items + 2).tolist()
        # An item that two tasks share is taken to move both alike, which is the worst case.
        self._correlation = np.eye(len(tasks)) if shared is None else shared / np.sqrt(np.outer(items, items))
        self._seed_variance = _seed_variance(tasks, shares) if self.seeds > 1 else None
        self._is_strict = trained == 2 or luck.choices > 1

    def lift(self) -> Lift:
        """Return the mean with its 95% interval, which includes 0 wherever the exact test cannot rule that out."""
        margin = self._margin(ALPHA, self._seed_variance, self._is_strict)
        low, high = max(min(self._centre - margin, self.value), -1), min(max(self._centre + margin, self.value), 1)
        p = exact_p(self.tasks[0].mean(axis=0)) if len(self.tasks) == 1 else None
        if p is not None and p >= ALPHA:
            low, high = min(low, 0), max(high, 0)
        return Lift(self.value, float(low), float(high), p)

    def corrected_lift(self, runs: int, pooled: SeedVariance | None) -> Lift:
        """Return the mean with an interval that allows for every pair among `runs` runs (Bonferroni).

        A pair's few seeds say little so far out in the tail, so this uses one run's variance as `pooled` over all runs.
        The interval is never narrower than the pair's own.
        """
        own, margin = self.lift(), self._margin(ALPHA / math.comb(runs, 2), self._pooled(pooled), is_strict=True)
        low, high = max(min(own.low, self._centre - margin), -1), min(max(own.high, self._centre + margin), 1)
        return own._replace(low=float(low), high=float(high))

    def is_lead(self, runs: int, pooled: SeedVariance | None) -> bool:
        return self.corrected_lift(runs, pooled).low > 0

    def sample_to_settle(self, runs: int, pooled: SeedVariance | None) -> SampleSize | None:
        """Return the smallest evaluation that would likely show this difference on one task, if it is real.

        Smallest is by items times seeds. With one seed nothing is known of seed variance, so only the items grow.
        """
        items, variance, sizes = self.tasks[0].shape[1], self._pooled(pooled), []
        for seeds in range(self.seeds, max(self.seeds, MOST_SEEDS if variance else 1) + 1):
            for growth in GROWTHS:
                own = self._margin(ALPHA, self._seed_variance, self._is_strict, growth, seeds)
                corrected = self._margin(ALPHA / math.comb(runs, 2), variance, True, growth, seeds)
                if max(own, corrected) * POWER_FACTOR <= abs(self.value) and (growth, seeds) != (1, self.seeds):
                    sizes.append(SampleSize(items if growth == 1 else _round_up(items * growth), seeds))
                    break
        return min(sizes, key=math.prod, default=None)

    def _pooled(self, pooled: SeedVariance | None) -> SeedVariance | None:
        if self._seed_variance and pooled:
            return SeedVariance(self.trained * pooled.total, self.trained * pooled.noise, pooled.degrees)
        return self._seed_variance

    def _margin(
        self, alpha: float, variance: SeedVariance | None, is_strict: bool, growth: float = 1, seeds: int = 0
    ) -> float:
        """Return the half-width of the interval that misses with the chance `alpha`.

        Taking the items' noise out of the seed term often leaves nothing of a real seed variance. Against the base
        model, whose own noise widens the item term, that does no harm at 95%. Elsewhere the margin must be strict:
        never less than that of a t interval over the seeds.

        `growth` and `seeds` ask what it would be with that many times the items, and with that many seeds.
        """
        quantiles = [_quantile(alpha, degrees, self.luck.item_choices) for degrees in self._item_degrees]
        by_task = self._item_errors * quantiles
        item_term = by_task @ self._correlation @ by_task / growth
        if variance is None:
            return math.sqrt(item_term + self.luck.margin**2)
        seeds = seeds or self.seeds
        scale = _quantile(alpha, variance.degrees * (seeds - 1) // (self.seeds - 1), self.luck.choices) ** 2 / seeds
        beyond_noise = max(variance.total - variance.noise, 0)
        total = beyond_noise + (variance.total - beyond_noise) / growth
        return math.sqrt(max(item_term + scale * beyond_noise, scale * total if is_strict else 0))


def _round_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return int(math.ceil(count / unit) * unit)


def paired_lift(differences: np.ndarray) -> Lift:
    """Return the mean of one task's [seeds, items] differences in score, with its 95% interval and its exact p."""
    return Difference([differences]).lift()


@cache
def _quantile(alpha: float, degrees: int, choices: int) -> float:
    """Return Student's two-sided quantile, or the like for an estimate that was picked as the best of several.

    The best of several lies above the truth by the expected maximum of so many normal errors (Blom's formula). That
    makes its t noncentral, and leaves only one side on which to miss.
    """
    if choices == 1:
        return -float(stdtrit(degrees, alpha / 2))
    expected_maximum = -ndtri(0.625 / (choices + 0.25))
    return float(nctdtrit(degrees, expected_maximum, 1 - alpha))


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


def _seed_variance(tasks: Sequence[np.ndarray], shares: np.ndarray) -> SeedVariance:
    """Return the variance between the seeds' weighted means of [seeds, items] values.

    A task with one row, such as that of a prompt without shots, counts alike for every seed.
    """
    seeds = max(map(len, tasks))
    tasks = [np.broadcast_to(task, (seeds, task.shape[1])) for task in tasks]
    noise, degrees = 0.0, seeds - 1
    for share, task in zip(shares, tasks, strict=True):
        if (items := task.shape[1]) > 1:
            noise += share**2 * (task - task.mean(axis=0)).var(axis=1, ddof=1).sum() / degrees / items
    by_seed = shares @ np.array([task.mean(axis=1) for task in tasks])
    return SeedVariance(float(by_seed.var(ddof=1)), float(noise), degrees)


def pooled_seed_variance(runs: Iterable[Sequence[np.ndarray]], weights: Sequence[float]) -> SeedVariance | None:
    """Return the mean seed variance of these runs, each with its [seeds, items] scores by task.

    A run that collapsed on a seed is left out, because it would make every other pair a tie.
    """
    shares = np.divide(weights, sum(weights))
    variances = [_seed_variance(tasks, shares) for tasks in runs if max(map(len, tasks)) > 1]
    if not (steady := [variance for variance in variances if variance.total - variance.noise < COLLAPSE_SD**2]):
        return None
    totals, noises, degrees = np.transpose(steady)
    # Where a few runs hold most of the variance, any other may be like them, with seeds that happened to agree. So each
    # run is also weighted by its own variance, with the factor that makes this equal the mean for runs that are alike.
    weighted = (totals**2 * degrees / (degrees + 2)).sum() / totals.sum() if totals.any() else 0.0
    return SeedVariance(max(totals.mean(), weighted), noises.mean(), int(degrees.sum()))


def luck_margin(scores: Sequence[float]) -> float:
    """Return how much of a winner's score may be luck, from the validation scores of candidates with one seed each.

    Their spread is all that is known of seed variance. Where enough others remain, the winner is left out of it, so
    that a real lead does not count against itself.
    """
    sample = sorted(scores)[:-1] if len(scores) > 3 else scores
    if len(sample) < 2:
        return 0.0
    return min(MOST_LUCK, _quantile(ALPHA, len(sample) - 1, len(scores)) * float(np.std(sample, ddof=1)))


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


def shared_ranks(scores: Sequence[float], beats: Callable[[int, int], bool]) -> list[int]:
    """Return the ranks of runs with these scores, best first. `beats` takes the places of two runs in that order.

    Runs share a rank so long as its best run beats none of them. Ties are not transitive, so a boundary may have to
    part two tied runs. It goes where the scores are furthest apart.
    """
    ranks: list[int] = []
    while (leader := len(ranks)) < len(scores):
        beaten = next((place for place in range(leader + 1, len(scores)) if beats(leader, place)), None)
        if beaten is None:
            end = len(scores)
        else:
            end = max(range(beaten, leader, -1), key=lambda place: scores[place - 1] - scores[place])
        ranks += [leader + 1] * (end - leader)
    return ranks


def ties_across_ranks(ranks: Sequence[int], beats: Callable[[int, int], bool]) -> list[int | None]:
    """Return, for each run, the highest rank above its own that has a run which does not beat it."""
    return [
        next((ranks[above] for above in range(max(place - NEIGHBOURS, 0), rank - 1) if not beats(above, place)), None)
        for place, rank in enumerate(ranks)
    ]
