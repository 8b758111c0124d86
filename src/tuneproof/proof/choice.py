"""The rule by which a sweep is won."""

from collections.abc import Sequence
from statistics import fmean


def winner(candidates: Sequence[Sequence[float]]) -> int | None:
    """Given the validation scores of each one's proved seeds: most seeds, then the best mean, then the first."""
    merits = {index: (len(scores), fmean(scores)) for index, scores in enumerate(candidates) if scores}
    return max(merits, key=merits.__getitem__, default=None)
