"""Makes each decision of a race: shares the budget among the runs, has halving.py tune each, and buys more seeds.

    race = decide(rules, None, [], {})
    while race.ordered:
        ...  # Train, prove and score them on the validation split.
        race = decide(rules, race, results, items)

It is a pure function of the scores and the stored pace. docs/budget.md has the rules.
"""

from collections.abc import Sequence
from itertools import count, islice

import numpy as np

from tuneproof.stages.race import Candidate, Race, Result, Rules, Standing
from tuneproof.tuning.halving import Halving
from tuneproof.tuning.scoreboard import BEHIND, Items, standard_error
from tuneproof.tuning.sweeps import USUAL_TUNING_SEED

ROUND_SECONDS = 3
"""Snakemake and the decision itself take about this long between two rounds."""
LEEWAY = 1.2
"""A race is refused if, once timed, a fair try for each run takes over so many times its budget."""
FEWEST_SEEDS, MOST_SEEDS = 3, 10
"""The race adds seeds only to reach so many. Two tell so little of their spread that they settle less than one."""


def decide(rules: Rules, before: Race | None, results: Sequence[Result], items: Items) -> Race:
    """Return the race with its next round. `results` are those of all rounds so far."""
    field = _Field(rules, results, items)
    offered = {standing.run: standing.offered for standing in before.standings} if before else {}
    offered |= field.allowances()
    ready = [name for name in field.open if all(field.runs[ancestor].finals for ancestor in field.ancestors(name))]
    ordered = [candidate for name in ready for candidate in field.runs[name].next(offered[name])] or field.more_seeds()
    return Race(
        budget=rules.budget,
        spent=round(field.committed(), 1),
        results=list(results),
        standings=[field.standing(name, offered.get(name, run.spent)) for name, run in field.runs.items()],
        ordered=ordered,
    )


def least_budget(rules: Rules, results: Sequence[Result], items: Items) -> float:
    """Return the seconds in which each run gets a fair try."""
    field = _Field(rules, results, items)
    return field.committed() + sum(field.runs[name].least() - field.runs[name].spent for name in field.open)


class _Field:
    """All runs of a race, as its results leave them."""

    def __init__(self, rules: Rules, results: Sequence[Result], items: Items) -> None:
        self._rules, self._items, self._slowness = rules, items, _slowness(rules, results)
        self._rounds = max((result.round for result in results), default=0)
        self.runs: dict[str, Halving] = {}
        self.open: list[str] = []
        """The runs that have no winner yet, and may get one."""
        for entrant in rules.entrants:
            own = [result for result in results if result.candidate.run == entrant.name]
            self.runs[entrant.name] = run = Halving(entrant, own, items, rules, self._slowness)
            if not run.finals and not any(map(self._has_failed, [entrant.name, *entrant.ancestors])):
                self.open.append(entrant.name)

    def ancestors(self, name: str) -> list[str]:
        return self.runs[name].entrant.ancestors

    def _has_failed(self, name: str) -> bool:
        run = self.runs[name]
        return run.is_out or bool(run.finals and run.finals[0].score is None)

    def _spent_by(self, name: str) -> float:
        run = self.runs[name]
        return run.spent + sum(
            run.prices.at_the_end(final.candidate) for final in run.finals if final.score is not None
        )

    def committed(self) -> float:
        """Return the time that is gone, with that of the test scores that are certain to follow."""
        others = self._rules.others
        besides = others.setup + others.scoring * self._slowness + ROUND_SECONDS * (self._rounds + 2)
        return besides + sum(map(self._spent_by, self.runs))

    def allowances(self) -> dict[str, float]:
        """Offer each open run the same share, less the final trainings that it builds on, so as to use up the budget.

        A run gets at least a fair try, and no more than it could use.
        """
        bounds = {name: (self.runs[name].least(), self.runs[name].most()) for name in self.open}
        trained = {
            name: sum(run.prices.training(final.candidate) for final in run.finals) for name, run in self.runs.items()
        }

        def at(share: float) -> dict[str, float]:
            offered, trainings = {}, dict(trained)
            for name, (least, most) in bounds.items():
                offered[name] = min(max(share - sum(map(trainings.__getitem__, self.ancestors(name))), least), most)
                trainings[name] = self.runs[name].final_training(offered[name])
            return offered

        available = self._rules.budget - self.committed() + sum(self.runs[name].spent for name in self.open)
        low, high = 0.0, 2 * self._rules.budget
        for _ in range(20):
            middle = (low + high) / 2
            low, high = (middle, high) if sum(at(middle).values()) <= available else (low, middle)
        return at(low)

    def more_seeds(self) -> list[Candidate]:
        """Spend what is left on the runs that could be best, and on their ancestors. A round at most doubles them."""
        if len(contenders := self._contenders()) < 2:
            return []
        names = [name for name in self.runs if any(name in (each, *self.ancestors(each)) for each in contenders)]
        seeded = [self.runs[name] for name in names if self.runs[name].has_seeds]
        held = [{final.candidate.seed: None for final in run.finals} for run in seeded]
        known = list(dict.fromkeys(seed for seeds in held for seed in seeds))
        unused = (seed for seed in count() if seed not in known and seed != USUAL_TUNING_SEED)
        in_order, fewest = [*known, *islice(unused, MOST_SEEDS)], min(map(len, held), default=MOST_SEEDS)
        for total in range(min(MOST_SEEDS, max(2 * fewest, FEWEST_SEEDS)), max(fewest, FEWEST_SEEDS - 1), -1):
            further = {
                run: [run.finals[0].candidate.replace(seed=seed) for seed in in_order[:total] if seed not in seeds]
                for run, seeds in zip(seeded, held, strict=True)
            }
            if sum(run.prices.of(finals) for run, finals in further.items()) <= self._rules.budget - self.committed():
                return [final for finals in further.values() for final in finals]
        return []

    def _contenders(self) -> list[str]:
        """Return the best two runs by their validation scores, and any other that is not clearly behind."""
        scores = {
            name: run.final_scores
            for name, run in self.runs.items()
            if run.final_scores is not None and all(final.score is not None for final in run.finals)
        }
        best_first = sorted(scores, key=lambda name: -scores[name].mean())
        gaps = {name: scores[best_first[0]] - scores[name] for name in best_first[2:]}
        return best_first[:2] + [name for name, gap in gaps.items() if gap.mean() <= BEHIND * standard_error(gap)]

    def standing(self, name: str, offered: float) -> Standing:
        run = self.runs[name]
        finals = [final.candidate for final in run.finals]
        leader = finals[0] if finals else run.leader if run.leader in self._items else None
        scores = [self._items[each].mean() for each in finals or [run.leader] if each in self._items]
        return Standing(
            run=name,
            offered=round(offered, 1),
            spent=round(self._spent_by(name), 1),
            leader=leader,
            score=round(float(np.mean(scores)), 6) if scores else None,
            seeds=[final.seed for final in finals] if run.has_seeds else [],
            ending="racing" if name in self.open else run.ending(),
            seed_seconds=round(run.prices.of([finals[0].replace(seed=-1)]), 1) if finals else 0.0,
            test_seconds=round(run.prices.test_scores(finals[0]), 1) if finals else 0.0,
        )


def _slowness(rules: Rules, results: Sequence[Result]) -> float:
    """Return how many times as long as planning guessed the steps and the scoring have taken so far."""
    variants = {entrant.name: entrant.variants for entrant in rules.entrants}
    measured = guessed = 0.0
    for result in results:
        if result.score is not None:
            guess, steps = variants[result.candidate.run][result.candidate.variant].guess, result.candidate.steps
            measured += result.pace.step * steps + result.pace.scoring
            guessed += guess.step * steps + guess.scoring
    return measured / guessed if guessed else 1.0
