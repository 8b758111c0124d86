"""Tells which of two models some log-probs came from, where rounding is too large for any fixed limit.

In bf16, two engines with the same weights can differ by more than a whole run moves a model. So the proof asks whether
the observed log-probs lie nearer to the expected model's than to a rival's, such as those of the starting model.
"""

from collections.abc import Sequence

import numpy as np

DECISIVE = 3.0
"""A lead of this many standard errors settles the question, and so does one that far below zero."""
SMALLEST_DISTANCE = 1e-5
"""Log-probs that are closer than this count as equal."""
LARGEST_VOTE = 3.0
VOTE_DEVIATION = 1.5
"""A vote's standard deviation where rounding alone decides it, as measured on SmolLM2-135M in bf16."""


def lead_over_rival(observed: Sequence[float], expected: Sequence[float], rival: Sequence[float]) -> float:
    """Return by how many standard errors `observed` is nearer to `expected` than to `rival`.

    Each token votes with the logarithm of the ratio of its two distances. So a token of which the model is sure counts
    as much as a noisy one, and none can outvote the rest. If the two models are alike, a vote is as likely to be
    negative as positive, and the result is about a standard normal variable.
    """
    distances = np.maximum(np.abs(np.subtract([rival, expected], observed)), SMALLEST_DISTANCE)
    votes = np.log(distances[0] / distances[1]).clip(-LARGEST_VOTE, LARGEST_VOTE)
    return float(votes.sum() / VOTE_DEVIATION / np.sqrt(np.count_nonzero(votes) or 1))
