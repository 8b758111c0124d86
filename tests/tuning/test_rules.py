"""The race's rules on simulated runs, whose true scores and times are known."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuneproof.durations import budget_text, seconds_of, time_text
from tuneproof.stages.race import Entrant, Pace, Result, Rules, Variant
from tuneproof.tuning.race import decide, least_budget
from tuneproof.tuning.rates import neighbours, prior_rate

PACE = Pace(step=1, setup=3, scoring=4)
ITEMS = 400


def trained(name="sft", seeds=(0,), variants=("",), steps=None, **more):
    defaults = {"prior": 1e-3, "shortest": 8, "longest": 100_000, "continues": True}
    options = {variant: Variant(guess=PACE, steps=steps, test_share=2) for variant in variants}
    return Entrant(name=name, seeds=list(seeds), variants=options, **defaults | more)


def peaked(rate, top=0.85, half=30):
    """A score that rises with the steps, and falls by 12 points with each factor of three from `rate`."""

    def score(candidate):
        distance = abs(2 * math.log10(candidate.rate / rate)) if candidate.rate else 0
        return max(0, top - 0.12 * distance) * candidate.steps / (candidate.steps + half)

    return score


def race(budget, entrants, truths, pace=PACE, seed=0):
    """Return the finished race and the seconds that it truly took. A truth of None stands for a rejection."""
    rules, random = Rules(budget=budget, margin=0.02, entrants=entrants), np.random.default_rng(seed)
    difficulty, results, items, clock = np.linspace(0, 1, ITEMS, endpoint=False), [], {}, 0
    state = decide(rules, None, results, items)
    for number in range(1, 100):
        for candidate in state.ordered:
            assert candidate not in [result.candidate for result in results]
            if (truth := truths[candidate.run](candidate)) is not None:
                items[candidate] = (difficulty + random.normal(0, 0.03, ITEMS) < truth).astype(float)
            same = [
                r.candidate for r in results if (r.candidate.run, r.candidate.line) == (candidate.run, candidate.line)
            ]
            kept = max((each.steps for each in same), default=0)
            resumed = kept if kept <= candidate.steps // (2 if candidate.is_final else 1) else 0
            seconds = pace.setup + pace.scoring + pace.step * (candidate.steps - resumed)
            clock += seconds + candidate.is_final * (truth is not None) * (pace.setup + 2 * pace.scoring)
            score = items[candidate].mean() if candidate in items else None
            results.append(Result(candidate=candidate, round=number, score=score, pace=pace, seconds=seconds))
        if not (state := decide(rules, state, results, items)).ordered:
            return state, clock + 3 * number
    raise AssertionError("the race does not end")


def standing(state, run="sft"):
    return next(each for each in state.standings if each.run == run)


@pytest.mark.parametrize("best", [3e-5, 3e-4, 1e-3, 1e-2])
def test_the_grid_grows_past_the_edge_that_wins(best):
    state, _ = race(6000, [trained()], {"sft": peaked(best)})
    assert standing(state).leader.rate == best


def test_losers_stop_early_and_tuning_takes_at_most_a_fifth():
    state, _ = race(3000, [trained(seeds=(0, 1, 2))], {"sft": peaked(1e-3, half=2000)})
    longest = {result.candidate.rate: result.candidate.steps for result in state.results}
    assert longest[1e-3] >= 8 * min(longest.values())
    assert sum(result.seconds for result in state.results if not result.candidate.is_final) <= 600
    assert {result.candidate.seed for result in state.results if not result.candidate.is_final} == {1001}
    assert (standing(state).seeds, standing(state).ending) == ([0, 1, 2], "improving")


def test_where_scoring_takes_much_of_the_time_the_rest_goes_into_steps_and_not_into_rates():
    pace = Pace(step=3, setup=6, scoring=13)
    entrant = trained().replace(variants={"": Variant(guess=pace, test_share=7.5)})
    state, _ = race(300, [entrant], {"sft": peaked(1e-3)}, pace)
    assert {result.candidate.rate for result in state.results} == {1e-3} and standing(state).leader.steps >= 40


def test_a_small_lead_does_not_move_the_rate_from_the_prior():
    flat = [race(1500, [trained()], {"sft": lambda candidate: 0.5}, seed=seed)[0] for seed in range(20)]
    assert sum(standing(state).leader.rate == 1e-3 for state in flat) >= 12


def test_runs_get_equal_shares_with_what_they_build_on_counted():
    entrants = [trained(), trained("other"), trained("child", ancestors=["sft"])]
    state, _ = race(9000, entrants, dict.fromkeys(("sft", "other", "child"), peaked(1e-3, half=5000)))
    sft, other, child = state.standings
    assert other.spent == pytest.approx(sft.spent, rel=0.05)
    assert child.spent + sft.leader.steps * PACE.step == pytest.approx(sft.spent, rel=0.25)
    rounds = {(result.candidate.run, result.candidate.is_final): result.round for result in reversed(state.results)}
    assert rounds["child", False] > rounds["sft", True]


@pytest.mark.parametrize(
    ("truth", "ending"), [(peaked(1e-3, half=1), "converged"), (lambda candidate: None, "rejected")]
)
def test_a_run_that_has_converged_or_has_no_signal_hands_its_time_back(truth, ending):
    state, clock = race(20_000, [trained("done"), trained()], {"done": truth, "sft": peaked(1e-3, half=5000)})
    assert standing(state, "done").ending == ending and standing(state, "done").spent < 4000
    assert standing(state).spent > 16_000 and clock > 16_000


def test_what_builds_on_a_rejected_run_takes_no_time():
    truths = {"sft": lambda candidate: None, "child": peaked(1e-3)}
    state, _ = race(2000, [trained(), trained("child", ancestors=["sft"])], truths)
    assert [result.candidate.run for result in state.results] == ["sft", "sft"]
    assert [result.candidate.rate for result in state.results] == [1e-3, 3e-4]


def test_a_rate_that_is_rejected_as_it_trains_on_does_not_win():
    def truth(candidate):
        return None if candidate.rate >= 1e-3 and candidate.steps > 8 else peaked(1e-2)(candidate)

    state, _ = race(3000, [trained()], {"sft": truth})
    assert standing(state).leader.rate == 3e-4 and standing(state).score


@pytest.mark.parametrize("seed", range(40))
def test_no_candidate_is_ordered_on_a_line_that_is_out(seed):
    random = np.random.default_rng(seed)
    state, _ = race(3000, [trained()], {"sft": lambda candidate: None if random.random() < 0.4 else 0.5})
    for place, result in enumerate(state.results):
        rejected = [earlier.candidate for earlier in state.results[:place] if earlier.score is None]
        assert not any(each.line == result.candidate.line and each.steps >= result.candidate.steps for each in rejected)


def test_time_that_is_left_buys_seeds_for_the_runs_that_could_be_best_and_their_parents():
    entrants = [trained(name, steps=32) for name in ("weak", "parent", "rival")] + [
        trained(steps=32, ancestors=["parent"])
    ]
    tops = {"weak": 0.3, "parent": 0.3, "rival": 0.8, "sft": 0.8}
    state, clock = race(1700, entrants, {name: peaked(1e-3, top, half=1) for name, top in tops.items()})
    seeds = {each.run: each.seeds for each in state.standings}
    assert seeds["weak"] == [0] and seeds["sft"] == seeds["rival"] == seeds["parent"] and len(seeds["sft"]) > 3
    assert 0.8 * 1700 < clock <= 1700


def test_listed_values_are_all_tried_and_halved():
    names = [f"lora_rank = {rank}" for rank in range(8)]
    entrant = trained(variants=names, steps=256, prior=None)
    state, _ = race(5000, [entrant], {"sft": lambda candidate: 0.5 + 0.001 * names.index(candidate.variant)})
    fields = [sum(result.candidate.steps == steps for result in state.results) for steps in (32, 64, 128)]
    assert fields == [8, 4, 2] and {result.candidate.rate for result in state.results} == {None}


def test_a_prompt_gets_the_best_shots_that_it_can_afford():
    costs, scores = {"0": 4, "4": 8, "16": 30, "64": 5000}, {"0": 0.1, "4": 0.6, "16": 0.5, "64": 0.9}
    variants = {
        name: Variant(guess=Pace(scoring=cost), steps=0, is_optional=name != "0") for name, cost in costs.items()
    }
    state, _ = race(
        300, [Entrant(name="few", seeds=[0], variants=variants)], {"few": lambda each: scores[each.variant]}
    )
    assert {result.candidate.variant for result in state.results} == {"0", "4", "16"}
    assert standing(state, "few").leader.variant == "4"


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.floats(1, 60),
    st.sampled_from([0.2, 1, 5]),
    st.sampled_from([(0,), (0, 1, 2)]),
    st.sampled_from([3e-4, 1e-3, 3e-3]),
    st.booleans(),
)
def test_any_fair_budget_is_kept_however_wrong_the_estimate(times_the_least, slowness, seeds, best, has_child):
    pace = PACE.replace(step=slowness * PACE.step, scoring=slowness * PACE.scoring)
    entrants = [trained(seeds=seeds), trained("other", seeds, ancestors=["sft"] * has_child)]
    timed = [each.replace(variants={"": each.variants[""].replace(guess=pace)}) for each in entrants]
    budget = times_the_least * least_budget(Rules(budget=1, margin=0.02, entrants=timed), [], {})
    truths = dict.fromkeys(("sft", "other"), peaked(best, half=100))
    state, clock = race(budget, entrants, truths, pace)
    has_converged = all(each.ending == "converged" for each in state.standings)
    assert clock <= 1.05 * budget and (clock >= 0.8 * budget or has_converged)
    assert state.spent == pytest.approx(clock, abs=10)


def test_the_prior_falls_with_the_models_width_and_with_alpha():
    assert [prior_rate(3e-4, width, 32) for width in (576, 4096, None)] == [1e-3, 3e-4, 3e-4]
    assert (prior_rate(5e-5, 576, 32), prior_rate(3e-4, 576, 128)) == (1e-4, 3e-4)
    assert (neighbours(3e-4), neighbours(0.1)) == ([1e-3, 1e-4], [0.03])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("20m", 1200),
        ("1h30m", 5400),
        ("1.5h", 5400),
        (" 2 Hours ", 7200),
        ("1h 5 min", 3900),
        ("1d", 86_400),
    ],
)
def test_a_budget_is_read_as_people_write_it(text, seconds):
    assert seconds_of(text) == seconds == seconds_of(time_text(seconds))


@pytest.mark.parametrize("text", [20, "20", "", "1,5h", "20ms", "2 months", "1:30", "-1h", "0m", "400d", "1h30"])
def test_an_unclear_budget_is_refused(text):
    with pytest.raises(ValueError, match="Give "):
        seconds_of(text)


def test_a_suggested_budget_is_rounded_up():
    assert [budget_text(seconds) for seconds in (1, 61, 3601)] == ["1m", "2m", "1h10m"]
