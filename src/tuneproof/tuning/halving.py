"""Tunes one run within the time that race.py offers it, by successive halving. docs/budget.md has the rules.

1. The prior rate trains for a few steps, which times the run, and goes on to an eighth of the steps that it can afford.
2. There its neighbours and the run's listed values join it. A neighbour that leads gets a neighbour of its own.
3. The better half goes on to twice the steps, and so on, up to half of the final length.
4. The leader's values are trained on the run's seeds, for as many steps as the rest of the time buys.
"""

import math
from collections.abc import Sequence

import numpy as np

from tuneproof.stages.race import Candidate, Ending, Entrant, Result, Rules
from tuneproof.tuning.pricing import Prices
from tuneproof.tuning.rates import neighbours
from tuneproof.tuning.scoreboard import Items, best_by_length, converged_at, is_near_the_top, ranking
from tuneproof.tuning.sweeps import tuning_seed

TUNING_SHARE = 1 / 5
"""Tuning takes at most this share of a run's time, less what setting up and scoring its final trainings takes."""
FIRST_RUNG = 8
"""Rates are first compared after about one in so many of the final steps."""
FEWEST_TO_CONVERGE, PATIENCE = 64, 16
"""A run is not taken to have converged before so many steps, nor before one in so many of those that its share buys."""


class Halving:
    """One run's part of a race, as its `results` leave it."""

    def __init__(
        self, entrant: Entrant, results: Sequence[Result], items: Items, rules: Rules, slowness: float
    ) -> None:
        self.entrant, self.prices, self._margin = entrant, Prices(entrant, results, slowness), rules.margin
        self.spent = sum(result.seconds for result in results)
        self.finals = [result for result in results if result.candidate.is_final]
        proved = [items[final.candidate] for final in self.finals if final.candidate in items]
        self.final_scores: np.ndarray | None = np.mean(proved, axis=0) if proved else None
        """The winner's score on each validation item, averaged over the seeds that were proved."""
        self._tried = [result.candidate for result in results if not result.candidate.is_final]
        self._first_did_too_little = bool(results) and results[0].did_too_little
        rejected = [candidate for candidate in self._tried if candidate not in items]
        # Values that were proved at first, and rejected when they trained on, are out.
        self._items = {
            each: items[each]
            for each in self._tried
            if not any(each.line == other.line and each.steps <= other.steps for other in rejected)
        }
        self._rung = max((candidate.steps for candidate in self._items), default=entrant.shortest)
        field = {each: scores for each, scores in self._items.items() if each.steps == self._rung or entrant.is_whole}
        self._ranking = ranking(field, entrant.prior) if field else []
        self.leader = self._ranking[0] if field else self._candidate(next(iter(entrant.variants)), entrant.prior)
        """The best candidate of the longest ones. Until any is proved, the one to try first."""
        self._set_steps = entrant.variants[self.leader.variant].steps
        share, step = rules.budget / len(rules.entrants) / len(entrant.seeds), self.prices.pace(self.leader).step
        fewest = max(FEWEST_TO_CONVERGE, share / PATIENCE / (step or 1))
        self._converged_at = converged_at(self._items, rules.margin, fewest) if self._set_steps is None else None

    @property
    def _is_tuned(self) -> bool:
        return bool(self.entrant.prior) or len(self.entrant.variants) > 1 or self._set_steps is None

    @property
    def has_seeds(self) -> bool:
        return self.entrant.variants[self.leader.variant].has_seeds

    @property
    def is_out(self) -> bool:
        """Whether no candidate was proved, though it had a second try."""
        return bool(self._tried) and not self._items and not self._owed()

    def next(self, allowance: float) -> list[Candidate]:
        """Return the run's next candidates, which in the end are its final ones. It may take `allowance` in all."""
        if not self._is_tuned:
            return self.finals_of(self._steps_for(allowance))
        if not self._tried and not self.entrant.is_whole:
            return [self.leader]
        if not self._items:
            return self._owed()
        horizon = self._horizon(allowance)
        room = allowance - self.spent - self.prices.of(self.finals_of(horizon))
        return (
            self._climb(horizon, room)
            or self._newcomers(self._rung, room)
            or self._further_prompts(allowance)
            or self._survivors(horizon, room)
            or self.finals_of(self._steps_for(allowance - self.spent))
        )

    def least(self) -> float:
        """Return the time of a fair try: each listed value, and a final training of twice their steps."""
        pilot = [self.leader] if self._is_tuned and not self._tried and not self.entrant.is_whole else []
        owed = [*pilot, *self._owed()] if self._is_tuned else []
        return self.spent + self.prices.of([*owed, *self.finals_of(self._steps_for(0))])

    def most(self) -> float:
        """Return about the most time that it could put to use."""
        if not self._is_tuned:
            return self.least()
        finals = self.prices.of(self.finals_of(steps := self._steps_for(math.inf)))
        variants = [self._candidate(variant, self.leader.rate, steps) for variant in self.entrant.variants]
        return max(self.least(), self.spent + finals + (3 if steps else 2) * self.prices.of(variants))

    def final_training(self, allowance: float) -> float:
        """Return about how much of the allowance its final trainings will take."""
        return sum(map(self.prices.training, self.finals_of(self._horizon(allowance))))

    def finals_of(self, steps: int) -> list[Candidate]:
        seeds = self.entrant.seeds if self.has_seeds else [self.leader.seed]
        return [self.leader.replace(steps=steps, seed=seed, is_final=True) for seed in seeds]

    def ending(self) -> Ending:
        """Say why its final candidates, which have been scored, are no longer than they are."""
        if (scores := self.final_scores) is None:
            return "rejected"
        if self._set_steps is not None:
            is_cut_short = self.entrant.variants.keys() - {candidate.variant for candidate in self._tried}
            return "out of time" if self._is_tuned and is_cut_short else "set"
        steps = self.finals[0].candidate.steps
        if (self._converged_at and steps >= self._steps_for(math.inf)) or is_near_the_top(scores, self._margin):
            return "converged"
        if steps >= self.entrant.longest:
            return "longest"
        gain = (scores - best_by_length(self._items)[self._rung]).mean()
        return "improving" if gain > self._margin and scores.mean() < 1 else "out of time"

    def _candidate(self, variant: str, rate: float | None, steps: int | None = None) -> Candidate:
        steps = self.entrant.variants[variant].steps if self.entrant.is_whole else steps or self._rung
        seed = tuning_seed(self.entrant.seeds)
        return Candidate(run=self.entrant.name, variant=variant, rate=rate, steps=steps or 0, seed=seed)

    def _horizon(self, allowance: float) -> int:
        """Return the final length that tuning must leave time for."""
        overhead = self.prices.of(self.finals_of(0), resumes=False)
        return self._steps_for(allowance - TUNING_SHARE * max(0, allowance - overhead), resumes=False)

    def _steps_for(self, seconds: float, resumes: bool = True) -> int:
        """Return the longest final training that so much time buys, but none that is useless or too short to count."""
        if self._set_steps is not None:
            return self._set_steps
        least = 2 * self.entrant.shortest
        most = max(least, min(self.entrant.longest, 2 * (self._converged_at or self.entrant.longest)))
        finals, step = self.finals_of(most), self.prices.pace(self.leader).step or 1e-9
        # The price is linear in the steps, of which the first seed may save those that the leader has taken.
        per_step = step * len(finals) * self.entrant.copies
        steps = min(most, most + (seconds - self.prices.of(finals, resumes=False)) / per_step)
        saved = resumes * self.prices.resumed(finals[0]) * step / per_step
        steps += saved if steps + saved >= 2 * self._rung else 0
        return most if steps >= most else max(least, int(steps))

    def _owed(self, steps: int | None = None) -> list[Candidate]:
        """Return the candidates that are tried however short the time is: the listed values."""
        listed = [name for name, variant in self.entrant.variants.items() if not variant.is_optional]
        if self._tried and not self._items and not self.entrant.is_whole:
            # The first was rejected. Unless it was only too short to show anything, its rate may have been too high.
            rate = self.entrant.prior
            if rate and not self._first_did_too_little:
                rate = neighbours(rate)[-1]
            again = min(4 * self.entrant.shortest, self._set_steps or self.entrant.longest)
            tried_as_long = {each.line for each in self._tried if each.steps >= again}
            return [each for name in listed if (each := self._candidate(name, rate, again)).line not in tried_as_long]
        tried = [self.leader, *self._tried] if not self.entrant.is_whole else self._tried
        return [self._candidate(name, self.leader.rate, steps) for name in listed if name not in _variants(tried)]

    def _newcomers(self, steps: int, room: float) -> list[Candidate]:
        """Return what is owed, and as far as there is room, the leader's neighbours that have not lost to it yet."""
        chosen = self._owed(steps)
        for rate in neighbours(self.leader.rate) if self.leader.rate else ():
            candidate = self._candidate(self.leader.variant, rate, steps)
            has_lost = any(each.line == candidate.line for each in self._tried)
            if not has_lost and candidate not in chosen and self.prices.of([*chosen, candidate]) <= room:
                chosen.append(candidate)
        return chosen

    def _climb(self, horizon: int, room: float) -> list[Candidate]:
        """Take a lone candidate on to the first rung, in strides that let it be seen to converge on the way."""
        if self.entrant.is_whole or len({each.line for each in self._items}) > 1:
            return []
        first = 2 ** int(math.log2(max(1, horizon / FIRST_RUNG)))
        # The rung's whole field may take half of the room, so that its survivors can go on.
        while first > self._rung and self.prices.of(self._newcomers(first, math.inf)) > room / 2:
            first //= 2
        longer = self.leader.replace(steps=min(first, 4 * self._rung))
        if first <= self._rung or longer in self._tried:
            return []
        return [longer, *(self._newcomers(first, room) if longer.steps == first else [])]

    def _further_prompts(self, allowance: float) -> list[Candidate]:
        """Return the cheapest prompts that are left. Each must leave the time to score it, should it win."""
        untried = [self._candidate(name, None) for name in self.entrant.variants if name not in _variants(self._tried)]
        chosen: list[Candidate] = []
        for candidate in sorted(untried, key=lambda each: self.prices.of([each])):
            tuning = self.spent + self.prices.of([*chosen, candidate])
            seeds = len(self.entrant.seeds) if self.entrant.variants[candidate.variant].has_seeds else 1
            fits = tuning + seeds * self.prices.test_scores(candidate) <= allowance
            # A round at most triples the time so far, so that a wrong guess is corrected before it costs much.
            chosen += [candidate] if fits and (not chosen or tuning <= 3 * self.spent) else []
        return chosen

    def _survivors(self, horizon: int, room: float) -> list[Candidate]:
        steps, field = 2 * self._rung, sum(candidate.steps == self._rung for candidate in self._tried)
        if self.entrant.is_whole or steps > horizon / 2 or any(candidate.steps >= steps for candidate in self._tried):
            return []
        longer = [candidate.replace(steps=steps) for candidate in self._ranking[: max(2, math.ceil(field / 2))]]
        finals = self.finals_of(horizon)
        if self.prices.resumed(finals[0]):  # The final training would take the leader's steps anyway.
            room += self.prices.pace(self.leader).step * self._rung
        while longer and self.prices.of(longer) > room:
            longer.pop()
        # One alone has no rival to beat. It goes on only while finding it converged would still save time.
        can_save_time = self._set_steps is None and steps <= horizon / 4
        return longer if len(longer) > 1 or can_save_time else []


def _variants(candidates: Sequence[Candidate]) -> set[str]:
    return {candidate.variant for candidate in candidates}
