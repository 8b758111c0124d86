"""How often `compare --require` passes a run that it should not, and how often a score's interval misses."""

import numpy as np
import pytest

from tuneproof.leaderboard.stats.requirements import rule
from tuneproof.leaderboard.stats.statistics import Difference, score_interval

TRIALS, MARGIN = 1000, 0.02


def difference(rng, items, lost, gained):
    """Draw right-or-wrong items, each of which A has lost or gained with these chances."""
    drawn = rng.choice([-1.0, 1.0, 0.0], (1, items), p=[lost, gained, 1 - lost - gained])
    return Difference([np.maximum(drawn, 0)], [np.maximum(-drawn, 0)])


def share_met(requirement, items, lost, gained):
    rng = np.random.default_rng(0)
    return np.mean(
        [rule(difference(rng, items, lost, gained), requirement, MARGIN).outcome == "met" for _ in range(TRIALS)]
    )


@pytest.mark.parametrize("items", [30, 200, 1000])
@pytest.mark.parametrize("gained", [0.03, 0.15])
def test_a_run_on_the_bar_seldom_passes(items, gained):
    assert share_met("better", items, gained, gained) <= 0.04
    assert share_met("no-worse", items, gained + MARGIN, gained) <= 0.04


@pytest.mark.parametrize("items", [100, 200, 1000])
def test_a_run_that_only_loses_items_seldom_passes_on_the_bar(items):
    assert share_met("no-worse", items, MARGIN, 0) <= 0.05


@pytest.mark.parametrize(("requirement", "lost", "gained"), [("better", 5, 9), ("no-worse", 8, 8)])
def test_the_items_that_it_asks_for_settle_it(requirement, lost, gained):
    drawn = np.repeat([[-1.0, 1.0, 0.0]], [lost, gained, 200 - lost - gained], axis=1)
    ruling = rule(Difference([np.maximum(drawn, 0)], [np.maximum(-drawn, 0)]), requirement, MARGIN)
    assert ruling.outcome == "cannot tell"
    assert 0.7 < share_met(requirement, ruling.needed.items, lost / 200, gained / 200) < 0.95


@pytest.mark.parametrize("items", [5, 13, 200])
@pytest.mark.parametrize("score", [0.03, 0.5, 0.85])
def test_a_scores_interval_holds_the_true_score(items, score):
    drawn = np.random.default_rng(0).random((TRIALS, 1, items)) < score
    assert np.mean([low <= score <= high for low, high in map(score_interval, drawn.astype(float))]) >= 0.92


def test_seeds_that_differ_widen_a_scores_interval():
    scores = (np.arange(1000) < np.array([[400], [500], [600]])).astype(float)
    assert np.ptp(score_interval(scores)) > 3 * np.ptp(score_interval(scores[1:2]))
