"""Compares and ranks runs, for rows.py and conclusions.py. statistics.py has the model of each pair."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from tuneproof.leaderboard.run_scores import RunScores
from tuneproof.leaderboard.stats.statistics import Difference, Lift, SeedVariance, seed_variance
from tuneproof.storage import digest

ByTask = tuple[RunScores, ...]
MOST_PAIRED = 100
"""Every pair among this many of a task's best runs is listed. That keeps a larger board linear in its runs."""
NEIGHBOURS = 20
"""For its rank, a run is compared with this many of the runs above it, for the same reason."""
NEAR = 0.1
"""A run that is further than this below the runner-up says nothing of how the best runs' seeds vary."""


class Standing(NamedTuple):
    rank: int | None = None
    ties_with_rank: int | None = None
    setup: str | None = None


class Contest:
    """One task's runs, best first. Each pair has one interval, on which lifts, ranks and the conclusion all rest.

    For an average, `by_task` gives each run's scores on every task, and `weights` the tasks' weights.
    """

    def __init__(
        self,
        best_first: Iterable[RunScores],
        by_task: Mapping[RunScores, ByTask] | None = None,
        weights: Sequence[float] = (1,),
    ) -> None:
        self.runs, self.weights = list(best_first), weights
        self.ranked = [run for run in self.runs if run.is_ranked]
        self._by_task = by_task or {run: (run,) for run in self.runs}
        self._lifts: dict[tuple[RunScores, RunScores], Lift | None] = {}

    def lift(self, run: RunScores, other: RunScores) -> Lift | None:
        """Return the first run's score minus the second's, or None if they have no test set or seed in common."""
        if (run, other) not in self._lifts:
            difference = self.difference(run, other)
            self._lifts[run, other] = difference.lift() if difference else None
        return self._lifts[run, other]

    def difference(self, run: RunScores, other: RunScores) -> Difference | None:
        contenders = self._contenders.get(self._setup(run), {})
        are_contenders = run in contenders and other in contenders
        pool = [contenders[peer] for peer in contenders if peer not in (run, other)] if are_contenders else []
        return self._difference(run, other, pool)

    def beats(self, run: RunScores, other: RunScores, among: int = 1) -> bool:
        lift = self.lift(run, other)
        return lift is not None and lift.among(among).low > 0

    def within(self, margin: float, leader: RunScores, rivals: Iterable[RunScores]) -> list[RunScores]:
        """Return the rivals that are shown to be at most `margin` behind, allowing for all those that might be."""
        lifts = {run: lift for run in rivals if (lift := self.lift(leader, run)) and lift.low <= margin}
        return [run for run, lift in lifts.items() if lift.among(len(lifts)).high <= margin]

    def pairs(self) -> Iterator[tuple[RunScores, RunScores]]:
        """Yield each pair, the higher score first. A run below the best MOST_PAIRED is paired with the best alone."""
        for place, run in enumerate(self.runs[:MOST_PAIRED]):
            yield from ((run, other) for other in self.runs[place + 1 : MOST_PAIRED if place else None])

    @cached_property
    def standings(self) -> dict[RunScores, Standing]:
        """Rank each run among those that have the same items and grader."""
        standings = {}
        for setup, runs in self._by_setup.items():
            ranks, name = self._ranks(runs), digest(setup)[:6] if len(self._by_setup) > 1 else None
            for place, run in enumerate(runs):
                above = (other for other in runs[max(place - NEIGHBOURS, 0) : place] if ranks[other] < ranks[run])
                ties = (ranks[other] for other in above if not self.beats(other, run))
                standings[run] = Standing(ranks[run], min(ties, default=None), name)
        return standings

    def _ranks(self, best_first: list[RunScores]) -> dict[RunScores, int]:
        """The first rank holds the runs that could be the best, the next those that could be the best of the rest.

        The highest of many level runs is high by luck, so it must be further ahead to rule one out (Hsu's rule).
        """
        ranks: dict[RunScores, int] = {}
        while rest := [run for run in best_first if run not in ranks]:
            level, top = sum(not self.beats(rest[0], run) for run in rest[1:]), rest[:NEIGHBOURS]
            could_be_best = [
                run
                for place, run in enumerate(rest)
                if not any(self.beats(better, run, among=level) for better in top[:place])
            ]
            ranks |= dict.fromkeys(could_be_best, len(ranks) + 1)
        return ranks

    @cached_property
    def _by_setup(self) -> dict[tuple[str, ...], list[RunScores]]:
        groups: dict[tuple[str, ...], list[RunScores]] = {}
        for run in self.ranked:
            groups.setdefault(self._setup(run), []).append(run)
        return groups

    @cached_property
    def _contenders(self) -> dict[tuple[str, ...], dict[RunScores, SeedVariance]]:
        """By setup, the runs that pool their seed variance: the best two, and those that are close to the second."""
        found = {}
        for setup, runs in self._by_setup.items():
            runs = without_twins(runs)
            behind = ((run, gap.lift()) for run in runs[2:] if (gap := self._difference(runs[1], run)))
            close = [run for run, gap in takewhile(lambda pair: pair[1].value <= NEAR, behind) if gap.low <= 0]
            scores = {run: [task.table for task in self._by_task[run]] for run in (*runs[:2], *close)}
            found[setup] = {run: own for run in scores if (own := seed_variance(scores[run], self.weights))}
        return found

    def _difference(self, run: RunScores, other: RunScores, pool: Sequence[SeedVariance] = ()) -> Difference | None:
        tasks = list(filter(None, map(RunScores.paired_with, self._by_task[run], self._by_task[other])))
        tables = [both for ours, theirs in tasks if (both := ours.beside(theirs))]
        if len(tables) < len(self._by_task[run]):
            return None
        shared = np.array([[first.shared_items(second) for second, _ in tasks] for first, _ in tasks])
        is_paired = all(ours.family & theirs.family for ours, theirs in tasks)
        steps = [max(ours.step, theirs.step) for ours, theirs in tasks]
        our_tables, their_tables = zip(*tables, strict=True)
        return Difference(our_tables, their_tables, self.weights, shared, pool, is_paired, steps)

    def _setup(self, run: RunScores) -> tuple[str, ...]:
        return tuple(task.setup for task in self._by_task[run])


def without_twins(runs: Iterable[RunScores]) -> list[RunScores]:
    """Keep the first of the runs that are one evaluation under several names."""
    first: dict[str, RunScores] = {}
    return [run for run in runs if first.setdefault(run.entry.eval, run) is run]
