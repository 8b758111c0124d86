import itertools
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.special import expit
from scipy.stats import binomtest, ttest_1samp
from scipy.stats import t as student

from boards import right
from harness import ROOT
from tuneproof.leaderboard.stats.statistics import Difference, exact_p, paired_lift, seeds_disagree

VALUES = st.sampled_from([-1, -1 / 3, 0, 0.5, 2 / 3, 1])
DIFFERENCES = arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=VALUES)
TRIALS = 1000
simulations = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "simulations.py")))
RIGHT_OR_WRONG, GRADED = simulations.RIGHT_OR_WRONG, simulations.GRADED


@given(DIFFERENCES)
def test_an_interval_holds_its_estimate_and_mirrors_with_it(differences):
    lift, mirrored = paired_lift(differences), paired_lift(-differences)
    assert -1 <= lift.low <= lift.value <= lift.high <= 1
    assert lift.low < lift.high
    assert (lift.low, lift.high, lift.p) == pytest.approx((-mirrored.high, -mirrored.low, mirrored.p))


@given(DIFFERENCES, st.integers(0, 50))
def test_allowing_for_other_runs_only_widens_an_interval(differences, count):
    plain, allowed = paired_lift(differences), paired_lift(differences).among(count)
    assert allowed.low <= plain.low and plain.high <= allowed.high
    assert (allowed == plain) == (count <= 2)


def test_where_the_seeds_decide_the_interval_is_a_t_interval_over_them():
    differences = right(6000, 6300, 6800, of=10_000) - right(5000, of=10_000)
    lift, expected = paired_lift(differences), ttest_1samp(differences.mean(axis=1), 0).confidence_interval()
    assert (lift.low, lift.high) == pytest.approx(expected, abs=0.002)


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


def test_an_interval_reaches_zero_where_the_exact_test_cannot_rule_it_out():
    lift = paired_lift(np.array([[1.0] * 5 + [0] * 195]))
    assert (lift.p, lift.low, lift.is_significant) == (0.0625, 0, False)


@pytest.mark.extended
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
        lift = paired_lift(trained.astype(float) - base)
        covered += lift.low <= truth - accuracy(0, item_spread) <= lift.high
    assert 0.93 <= covered / TRIALS <= (0.99 if items >= 200 else 1)


def test_an_average_weighs_tasks_and_not_their_sizes():
    small, large = np.ones((1, 100)), np.zeros((1, 10_000))
    assert Difference([small, large], [0 * small, 0 * large], [3, 1]).value == 0.75


def test_right_or_wrong_items_get_the_interval_of_agresti_and_min():
    won, lost, items = 30 + 0.5, 12 + 0.5, 200 + 2
    centre = (won - lost) / items
    margin = student.ppf(0.975, items) * np.sqrt(won + lost - (won - lost) ** 2 / items) / items
    lift = paired_lift(np.repeat([1.0, -1, 0], [30, 12, 158])[None])
    assert (lift.low, lift.high) == pytest.approx((centre - margin, centre + margin))


@pytest.mark.parametrize(("mean", "sd"), [(0, 0.01), (0.05, 0.01), (0.3, 0.02), (0.7, 0.05)])
def test_graded_intervals_are_nearly_t_intervals(mean, sd):
    differences = np.random.default_rng(0).normal(mean, sd, 200)
    lift, (low, high) = paired_lift(differences[None]), ttest_1samp(differences, 0).confidence_interval()
    assert 1 <= (lift.high - lift.low) / (high - low) <= 1.3
    assert lift.is_significant == (mean > 0)


@pytest.mark.parametrize("items", [14, 200])
@pytest.mark.parametrize("case", [case for case in simulations.COVERAGE_CASES if "60%" not in case])
def test_intervals_cover_extreme_scores_and_rare_differences(case, items):
    assert simulations.coverage(*simulations.COVERAGE_CASES[case], items, seeds=1, seed_sd=0, trials=300) >= 0.92


def test_the_interval_over_a_parent_covers_with_little_seed_variance():
    assert simulations.parent_coverage(GRADED, items=200, seed_sd=0.01, trials=500) >= 0.93


@pytest.mark.parametrize("kind", simulations.KINDS)
@pytest.mark.parametrize(("runs", "items", "seeds"), [(2, 40, 1), (2, 1000, 3), (5, 200, 3), (20, 200, 1)])
def test_level_runs_seldom_have_a_winner_and_their_intervals_cover(kind, runs, items, seeds):
    false_winner, covered, could_be_best = simulations.verdicts(
        simulations.KINDS[kind], [0] * runs, items, seeds, trials=800 // runs
    )
    assert false_winner <= 0.075 and covered >= 0.92 and could_be_best >= 0.85


def test_an_interval_allows_for_a_small_class_in_which_no_item_is_right():
    assert simulations.rare_class("macro_f1", [(0.85, 0.8, 0.2), (0.95, 0.9, 0)], items=100, trials=300) >= 0.93


def test_a_lead_of_ten_points_over_four_rivals_is_found_more_often_than_not():
    assert simulations.power(runs=5, items=200, seeds=3, lead=10, trials=1000) >= 0.55


def test_a_run_beyond_the_margin_is_seldom_found_within_it_and_one_well_inside_is():
    assert simulations.cheaper(GRADED, runs=10, items=500, seeds=1, gap=0.051, trials=200) <= 0.05
    assert simulations.cheaper(GRADED, runs=10, items=500, seeds=1, gap=0.025, trials=50) >= 0.8


def test_a_collapse_is_flagged_and_noise_is_not():
    _, collapsed, flagged = simulations.collapse(0.3, items=50, trials=200)
    assert 0.5 < collapsed <= flagged <= collapsed + 0.02
    assert seeds_disagree(right(80, 80, 0, of=1000)), "a collapse from 8% matters, though it is under 10 points"
    assert not seeds_disagree(right(800, 780, 760, of=1000)), "these differ, but by little"
    assert not seeds_disagree(right(0, 0, 0)) and not seeds_disagree(right(50))
