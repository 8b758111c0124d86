"""Says on which seed a sweep is tuned, for planning, and who wins it, for the choose stage and for the records."""

from collections.abc import Sequence
from itertools import count

USUAL_TUNING_SEED = 1001


def tuning_seed(seeds: Sequence[int]) -> int:
    """Return the seed of a sweep's candidates.

    A winner is partly picked for its luck with that seed, so it must be none of those that compare the methods. One
    seed compares only adapters, and then the winning adapter is the result.
    """
    if len(seeds) == 1:
        return seeds[0]
    return next(seed for seed in count(USUAL_TUNING_SEED) if seed not in seeds)


def winner(scores: Sequence[float | None]) -> int | None:
    """Return the candidate with the best validation score, or the first of those that tie. None if none has a score.

    A rejected candidate has none: `winner([0.6, None, 0.7])` is 2.
    """
    merits = {index: round(score, 9) for index, score in enumerate(scores) if score is not None}
    return max(merits, key=merits.__getitem__, default=None)
