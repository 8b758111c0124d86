"""Gives a score as one number for each item, for the leaderboard's statistics and for a race."""

import numpy as np

from tuneproof.stages.scores import Scores
from tuneproof.tasks.metrics import one_items_reach, pseudo_values


def item_grades(scores: Scores) -> np.ndarray:
    """Return the grader's value for each item, in the order of their ids."""
    return np.array([scores.items[key] for key in sorted(scores.items)])


def item_scores(scores: Scores) -> np.ndarray:
    """Return a value for each item, in the order of their ids, whose mean is `scores.score`."""
    if not scores.classified:
        return item_grades(scores)
    return pseudo_values(scores.classified.metric, *scores.classified.rows())


def largest_step(scores: Scores) -> float:
    """Return how far one more item could move a metric of classes, or 0 for a mean."""
    return one_items_reach(scores.classified.metric, *scores.classified.rows()) if scores.classified else 0.0
