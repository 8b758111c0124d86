"""Compares and ranks runs for rows.py. It tells statistics.py what is known of them besides their scores.

A run is given as its scores on each of several tasks. For a task's own table, that is one task.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from tuneproof.leaderboard.run_scores import ModelAndRun, RunScores, Sweep, TaskRuns
from tuneproof.leaderboard.stats.statistics import (
    Difference,
    Lift,
    Luck,
    SampleSize,
    SeedVariance,
    luck_margin,
    pooled_seed_variance,
    shared_ranks,
    ties_across_ranks,
)
from tuneproof.records.files import Record
from tuneproof.storage import digest

ByTask = tuple[RunScores, ...]
MOST_PAIRED = 100
"""Every pair among this many of a task's best runs is listed. That keeps a larger board linear in its runs."""


class Standing(NamedTuple):
    rank: int | None = None
    ties_with_rank: int | None = None
    setup: str | None = None


class Comparisons:
    """Compares runs on the weighted mean of some tasks."""

    def __init__(self, weights: Sequence[float] = (1,)) -> None:
        self.weights = weights
        self._shared: dict[tuple[str, ...], np.ndarray] = {}

    def score(self, run: ByTask) -> float:
        return float(np.average([task.score for task in run], weights=self.weights))

    def lift(self, run: ByTask, other: ByTask) -> Lift | None:
        difference = self.difference(run, other)
        return difference.lift() if difference else None

    def standings(self, best_first: Sequence[ByTask]) -> dict[ByTask, Standing]:
        """Rank each run among those that have the same items and grader."""
        groups: dict[tuple[str, ...], list[ByTask]] = {}
        for run in best_first:
            groups.setdefault(_setups(run), []).append(run)
        standings: dict[ByTask, Standing] = {}
        for setups, runs in groups.items():
            standings |= self._rank(runs, setup=digest(setups)[:6] if len(groups) > 1 else None)
        return standings

    def pooled_variance(self, runs: Iterable[ByTask]) -> SeedVariance | None:
        scores = ([np.array(list(task.scores.values())) for task in run] for run in runs)
        return pooled_seed_variance(scores, self.weights)

    def _rank(self, runs: list[ByTask], setup: str | None) -> dict[ByTask, Standing]:
        pooled = self.pooled_variance(runs)

        @cache
        def beats(better: int, worse: int) -> bool:
            difference = self.difference(runs[better], runs[worse])
            return difference is not None and difference.is_lead(len(runs), pooled)

        ranks = shared_ranks([round(self.score(run), 9) for run in runs], beats)
        ties = ties_across_ranks(ranks, beats)
        return {run: Standing(rank, tie, setup) for run, rank, tie in zip(runs, ranks, ties, strict=True)}

    def difference(self, run: ByTask, other: ByTask) -> Difference | None:
        by_task = [scores for task, rival in zip(run, other, strict=True) if (scores := task.minus(rival)) is not None]
        if len(by_task) < len(run):
            return None
        if (setups := _setups(run)) not in self._shared:
            self._shared[setups] = np.array([[task.shared_items(second) for second in run] for task in run])
        trained = sum(any(task.seeds for task in side) for side in (run, other))
        return Difference(by_task, self.weights, self._shared[setups], self._luck(run, other), trained)

    def _luck(self, run: ByTask, other: ByTask) -> Luck:
        """Return the luck of the sweeps behind just one of two runs. Where both build on a winner, its luck cancels."""
        by_task = [task.sweeps ^ rival.sweeps for task, rival in zip(run, other, strict=True)]
        margins = [math.hypot(*sorted(sweep.margin for sweep in sweeps)) for sweeps in by_task]
        sweeps = [sweep for sweeps in by_task for sweep in sweeps]
        return Luck(
            choices=math.prod(sweep.choices for sweep in sweeps),
            margin=float(np.average(margins, weights=self.weights)),
            item_choices=math.prod(sweep.item_choices for sweep in sweeps),
        )


class Contest:
    """One task's runs, best first, of which any two can be compared as strictly as its ranks are."""

    def __init__(self, best_first: Iterable[RunScores]) -> None:
        self.runs = list(best_first)
        self.ranked = [run for run in self.runs if run.is_ranked]
        self.comparisons = Comparisons()
        self._corrections: dict[str, tuple[int, SeedVariance | None]] = {}

    @cached_property
    def standings(self) -> dict[RunScores, Standing]:
        standings = self.comparisons.standings([(run,) for run in self.ranked])
        return {run: standing for (run,), standing in standings.items()}

    def pairs(self) -> Iterator[tuple[RunScores, RunScores]]:
        """Yield each pair, the higher score first. A run below the best MOST_PAIRED is paired with the best alone."""
        for place, run in enumerate(self.runs[:MOST_PAIRED]):
            yield from ((run, other) for other in self.runs[place + 1 : MOST_PAIRED if place else None])

    def corrected_lift(self, run: RunScores, other: RunScores) -> Lift | None:
        difference = self.comparisons.difference((run,), (other,))
        return difference.corrected_lift(*self._correction(run.setup)) if difference else None

    def sample_to_settle(self, run: RunScores, other: RunScores) -> SampleSize | None:
        difference = self.comparisons.difference((run,), (other,))
        return difference.sample_to_settle(*self._correction(run.setup)) if difference else None

    def _correction(self, setup: str) -> tuple[int, SeedVariance | None]:
        if setup not in self._corrections:
            rivals = [(run,) for run in self.ranked if run.setup == setup]
            self._corrections[setup] = max(len(rivals), 2), self.comparisons.pooled_variance(rivals)
        return self._corrections[setup]


def trace_sweeps(runs: TaskRuns, candidates: Sequence[RunScores], on_same_items: bool) -> None:
    """Fill in each run's `sweeps`, from the candidates of one task's sweeps."""
    scores: dict[ModelAndRun, list[float]] = {}
    for candidate in candidates:
        scores.setdefault((candidate.entry.label.model, candidate.entry.label.run), []).append(candidate.score)
    by_training = {run.entry.train: run for run in runs.values() if run.entry.train}
    sources = {}
    for (model, name), run in runs.items():
        run.sweeps = frozenset(_own_sweeps(run, scores.get((model, name), []), on_same_items))
        teachers = (by_training.get(teacher_training(record)) for record in run.records.values() if record.training)
        sources[run] = [source for source in (runs.get((model, run.entry.parent)), *teachers) if source]
    for run in TopologicalSorter(sources).static_order():
        run.sweeps = run.sweeps.union(*(source.sweeps for source in sources[run]))


def _own_sweeps(run: RunScores, candidate_scores: Sequence[float], on_same_items: bool) -> Iterator[Sweep]:
    if candidate_scores and run.seeds:  # A prompt without shots has no seed to be lucky with.
        yield Sweep(len(candidate_scores), luck_margin(candidate_scores))
    if candidate_scores and on_same_items:
        yield Sweep(item_choices=len(candidate_scores))
    training = next(iter(run.records.values())).training
    if training and training.kept_step and on_same_items:
        yield Sweep(item_choices=sum(point.step > 0 for point in training.curve))


def teacher_training(record: Record) -> str:
    """Return the fingerprint of the training of a run's teacher, or "" if no run of the pipeline taught it."""
    return (record.recipes["train"]["teacher"] or record.recipes.get("teach", {})).get("train") or ""


def _setups(run: ByTask) -> tuple[str, ...]:
    return tuple(task.setup for task in run)
