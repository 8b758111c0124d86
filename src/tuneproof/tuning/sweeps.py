"""Says who wins a sweep, for the choose stage and, where only the records are left, for planning."""

from collections.abc import Sequence
from statistics import fmean


def winner(candidates: Sequence[Sequence[float]]) -> int | None:
    """Return the candidate with the most proved seeds, then the best mean, then the first. None if none was proved.

    Each candidate is given as the validation scores of its proved seeds: `winner([[0.9], [0.6, 0.7], []])` is 1.
    """
    merits = {index: (len(scores), round(fmean(scores), 9)) for index, scores in enumerate(candidates) if scores}
    return max(merits, key=merits.__getitem__, default=None)
