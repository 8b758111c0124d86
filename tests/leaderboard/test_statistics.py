import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.special import expit
from scipy.stats import binomtest

from tuneproof.leaderboard.statistics import average_lift, exact_p, paired_lift, shared_ranks

VALUES = st.sampled_from([-1, -1 / 3, 0, 0.5, 2 / 3, 1])
DIFFERENCES = arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=VALUES)
TRIALS = 2000


@given(DIFFERENCES)
def test_an_interval_holds_its_estimate_and_mirrors_with_it(differences):
    lift, mirrored = paired_lift(differences), paired_lift(-differences)
    assert -1 <= lift.low <= lift.value <= lift.high <= 1
    assert lift.low < lift.high
    assert (lift.low, lift.high, lift.p) == pytest.approx((-mirrored.high, -mirrored.low, mirrored.p))


@given(st.lists(VALUES, min_size=1, max_size=9))
def test_the_exact_test_equals_trying_every_sign(values):
    totals = np.array([np.dot(signs, values) for signs in itertools.product([1, -1], repeat=len(values))])
    assert exact_p(np.array(values, float)) == pytest.approx(np.mean(np.abs(totals) >= abs(sum(values)) - 1e-9))


def test_the_exact_test_is_mcnemars_for_right_or_wrong_items_at_any_size():
    assert exact_p(np.repeat([1.0, -1, 0], [260, 215, 900])) == pytest.approx(binomtest(260, 475).pvalue)
    assert exact_p(np.repeat([1, -0.5], 40)) is None


def test_8_of_14_to_11_of_14_is_not_significant():
    lift = paired_lift(np.array([[1.0] * 3 + [0] * 11]))
    assert (round(lift.value, 2), lift.p, lift.is_significant) == (0.21, 0.25, False)


def test_the_exact_test_overrules_an_interval_that_just_excludes_zero():
    lift = paired_lift(np.array([[1.0] * 5 + [0] * 195]))
    assert (lift.p, lift.is_significant) == (0.0625, False)


@pytest.mark.parametrize(
    ("gain", "item_spread", "seed_spread"), [(0.8, 1.5, 0), (0.5, 0, 0.15), (0, 4, 0.3), (0.8, 1.5, 0.6)]
)
@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("items", [14, 200, 2000])
def test_intervals_cover_the_truth_and_are_not_needlessly_wide(items, seeds, gain, item_spread, seed_spread):
    """Items differ in difficulty and seeds in what they gain, both on the logit scale.

    With one seed the truth is that adapter's lift; with three it is the recipe's, over all seeds.
    """
    random = np.random.default_rng(0)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)

    def accuracy(shift, spread):
        return expit(shift + spread * nodes) @ weights / weights.sum()

    covered = 0
    for _ in range(TRIALS):
        ease, gains = random.normal(0, item_spread, items), random.normal(gain, seed_spread, (seeds, 1))
        base, trained = random.random(items) < expit(ease), random.random((seeds, items)) < expit(ease + gains)
        truth = accuracy(gains[0, 0], item_spread) if seeds == 1 else accuracy(gain, np.hypot(item_spread, seed_spread))
        lift = average_lift([trained.astype(float) - base], [1])
        covered += lift.low <= truth - accuracy(0, item_spread) <= lift.high
    print(f"coverage {items} items, {seeds} seeds: {covered / TRIALS:.1%}")
    assert 0.93 <= covered / TRIALS <= (0.99 if items >= 200 else 1)


def test_an_average_weighs_tasks_and_not_their_sizes():
    small, large = np.ones((1, 100)), np.zeros((1, 10_000))
    assert average_lift([small, large], [3, 1]).value == 0.75


@pytest.mark.parametrize(
    ("right", "ranks"),
    [
        ([90, 88, 60, 57, 10], [1, 1, 3, 3, 5]),
        ([90, 85, 84, 40], [1, 2, 2, 4]),
        ([15, 10, 5, 0], [1, 1, 3, 3]),
        ([50, 50, 50], [1, 1, 1]),
    ],
    ids=["clear groups", "the widest gap parts a chain of ties", "a chain does not tie its ends", "all alike"],
)
def test_runs_that_cannot_be_told_apart_share_a_rank(right, ranks):
    runs = [(np.arange(100) < count).astype(float) for count in right]
    assert shared_ranks(runs, right, lambda better, worse: paired_lift((better - worse)[None])) == ranks
