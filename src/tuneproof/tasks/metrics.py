"""Computes the metrics of classes, and splits each into a value per item, for the workers and the leaderboard.

Classes are numbers from 0. Only those that are some row's gold count, as with scikit-learn's `labels`. A reply that
gives any other number, such as NO_CLASS, is wrong and adds to no class.

>>> gold, given = [0, 0, 0, 1, 1], [0, 0, 1, 1, NO_CLASS]
>>> metric_value("macro_f1", gold, given), metric_value("f1:1", gold, given)
(0.65, 0.5)

Rows with the same number in `items` are one item, and share its weight of 1. By default each row is an item.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MEAN, MACRO_F1, BALANCED_ACCURACY = "mean", "macro_f1", "balanced_accuracy"
F1_OF = "f1:"
"""The start of the metric that is one class's F1. The class follows: by name in a pipeline file, here by number."""
NO_CLASS = -1


class Counts(NamedTuple):
    """The weight of the rows that have a class as their gold, as their reply, and as both."""

    gold: np.ndarray
    given: np.ndarray
    right: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return _ratio(self.right, self.given)

    @property
    def recall(self) -> np.ndarray:
        return _ratio(self.right, self.gold)

    @property
    def f1(self) -> np.ndarray:
        return _ratio(2 * self.right, self.gold + self.given)


class _Cells(NamedTuple):
    """The counts of each pair of an item and a class that occurs. An item of one row has at most two."""

    item: np.ndarray
    of_class: np.ndarray
    counts: Counts

    def by_class(self) -> Counts:
        return Counts(*(np.bincount(self.of_class, weights) for weights in self.counts))


def class_counts(gold: ArrayLike, given: ArrayLike, items: ArrayLike | None = None) -> Counts:
    """Return the counts of each class, up to the highest gold one."""
    return _cells(gold, given, items).by_class()


def metric_value(metric: str, gold: ArrayLike, given: ArrayLike, items: ArrayLike | None = None) -> float:
    """Return "macro_f1", "balanced_accuracy", or the F1 of one class, as in "f1:2"."""
    counts = class_counts(gold, given, items)
    scores = _class_scores(metric, counts)[_averaged(metric, counts)]
    return math.fsum(scores) / max(1, len(scores))


def pseudo_values(metric: str, gold: ArrayLike, given: ArrayLike, items: ArrayLike | None = None) -> np.ndarray:
    """Return each item's jackknife pseudo-value, all shifted so that their mean is the metric.

    They vary as the metric does from one test set to the next, so they can be treated like the items' own scores. They
    may lie outside 0 to 1. A class that loses its only item is left out of the average, as on a test set without it.
    """
    cells = _cells(gold, given, items)
    counts, of_class = cells.by_class(), cells.of_class
    scores, is_averaged = _class_scores(metric, counts), _averaged(metric, counts)

    # Leaving an item out changes only the classes of its own cells.
    rest = Counts(*(total[of_class] - own for total, own in zip(counts, cells.counts, strict=True)))
    is_gold = cells.counts.gold > 0
    vanishes = is_gold & (np.bincount(of_class, is_gold)[of_class] == 1)
    changes = np.where(vanishes, 0, _class_scores(metric, rest)) - scores[of_class]
    sums = scores[is_averaged].sum() + np.bincount(cells.item, changes * is_averaged[of_class])
    sizes = is_averaged.sum() - np.bincount(cells.item, vanishes & is_averaged[of_class])
    without = _ratio(sums, sizes)
    return metric_value(metric, gold, given, items) + (len(without) - 1) * (without.mean() - without)


def one_items_reach(metric: str, gold: ArrayLike, given: ArrayLike, items: ArrayLike | None = None) -> float:
    """Return the most that one more item could move the metric, by being right or wrong.

    The jackknife sees no variance in a small class whose items are all right or all wrong, so intervals add this.
    """
    counts = class_counts(gold, given, items)
    sizes = counts.gold if metric == BALANCED_ACCURACY else (counts.gold + counts.given) / 2
    sizes = sizes[_averaged(metric, counts)]
    return float(1 / (sizes.min() + 1) / len(sizes)) if len(sizes) else 0.0


def _cells(gold: ArrayLike, given: ArrayLike, items: ArrayLike | None) -> _Cells:
    gold, given = np.asarray(gold, dtype=int), np.asarray(given, dtype=int)
    items = np.arange(len(gold)) if items is None else np.unique(items, return_inverse=True)[1]
    weights, size = 1 / np.bincount(items)[items], gold.max() + 1
    is_class = np.isin(given, gold)
    keys = np.concatenate([items * size + gold, (items * size + given)[is_class]])
    keys, cell = np.unique(keys, return_inverse=True)
    of_gold, of_given = cell[: len(gold)], cell[len(gold) :]
    counts = Counts(
        gold=np.bincount(of_gold, weights, len(keys)),
        given=np.bincount(of_given, weights[is_class], len(keys)),
        right=np.bincount(of_gold, weights * (gold == given), len(keys)),
    )
    return _Cells(keys // size, keys % size, counts)


def _class_scores(metric: str, counts: Counts) -> np.ndarray:
    return counts.recall if metric == BALANCED_ACCURACY else counts.f1


def _averaged(metric: str, counts: Counts) -> np.ndarray:
    """Tell for each class whether the metric is an average over it."""
    if metric in (MACRO_F1, BALANCED_ACCURACY):
        return counts.gold > 0
    if not metric.startswith(F1_OF):
        raise ValueError(f"{metric!r} is no metric of classes")
    return (counts.gold > 0) & (np.arange(len(counts.gold)) == int(metric.removeprefix(F1_OF)))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide, with 0 for 0 / 0."""
    return np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)
