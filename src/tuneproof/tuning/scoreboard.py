"""Reads one run's candidates by their validation scores, for halving.py: who leads, and whether it has converged."""

import math
from collections.abc import Mapping

import numpy as np

from tuneproof.stages.race import Candidate
from tuneproof.tuning.rates import place_of

Items = Mapping[Candidate, np.ndarray]
"""The score of each validation item, for the candidates that were proved. All have the same order."""

LEVEL, BEHIND = 1.0, 2.0
"""A candidate is level with the best within so many standard errors, and is dropped beyond so many."""


def standard_error(differences: np.ndarray) -> float:
    return float(differences.std()) / math.sqrt(len(differences))


def ranking(field: Items, prior: float | None) -> list[Candidate]:
    """Return the candidates that are not clearly behind, best first.

    Most small leads are noise. So of those that are level with the best, the one whose rate is nearest the prior leads.
    """
    best = max(field, key=lambda candidate: field[candidate].mean())

    def is_within(errors: float, candidate: Candidate) -> bool:
        gap = field[best] - field[candidate]
        return bool(gap.mean() <= errors * standard_error(gap) + 1e-9)

    def place(candidate: Candidate) -> tuple[float, float]:
        distance = abs(place_of(candidate.rate) - place_of(prior)) if candidate.rate and prior else 0
        return distance if is_within(LEVEL, candidate) else math.inf, -round(field[candidate].mean(), 9)

    return sorted((candidate for candidate in field if is_within(BEHIND, candidate)), key=place)


def best_by_length(items: Items) -> dict[int, np.ndarray]:
    """Return the best candidate's scores at each number of steps, shortest first."""
    in_order = sorted(items, key=lambda candidate: (candidate.steps, items[candidate].mean()))
    return {candidate.steps: items[candidate] for candidate in in_order}


def is_near_the_top(scores: np.ndarray, margin: float) -> bool:
    """Return whether at most `margin` would be left to gain, even with one more item wrong."""
    return bool(1 - scores.mean() + 1 / len(scores) <= margin + 1e-9)


def converged_at(items: Items, margin: float, fewest: float) -> int | None:
    """Return the steps after which training is seen to gain no more, if there are such.

    Either it is near the top, or four times the steps gained at most `margin`, with a standard error to spare. A score
    that is flat over less than the `fewest` steps may not have begun to rise.
    """
    best = best_by_length(items)
    if near_the_top := [steps for steps, scores in best.items() if is_near_the_top(scores, margin)]:
        return near_the_top[0]
    steps = max(best, default=0)
    earlier = max((length for length in best if 4 * length <= steps), default=None)
    if not earlier or steps < fewest:
        return None
    gain = best[steps] - best[earlier]
    if gain.mean() + max(standard_error(gain), 1 / len(gain)) > margin:
        return None
    return earlier if gain.mean() < -standard_error(gain) else steps
