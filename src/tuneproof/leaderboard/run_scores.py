"""Gathers each run's seeds, which rows.py compares and ranks and warnings.py looks over."""

import sys
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tuneproof.records.concealing import concealed
from tuneproof.records.files import ManifestEntry, Record
from tuneproof.records.measures import measure_of
from tuneproof.records.runs import RunResult
from tuneproof.stages.item_scores import item_grades, item_scores, largest_step
from tuneproof.stages.scores import Seen
from tuneproof.storage import digest
from tuneproof.tasks.metrics import one_items_reach, pseudo_values


class ClassRows(NamedTuple):
    """One seed's arguments of the functions in tasks/metrics.py."""

    metric: str
    gold: np.ndarray
    given: np.ndarray
    items: np.ndarray

    def of(self, is_kept: np.ndarray) -> "ClassRows":
        """Return the rows of some items, which are numbered anew."""
        rows = is_kept[self.items]
        return ClassRows(self.metric, self.gold[rows], self.given[rows], (np.cumsum(is_kept) - 1)[self.items[rows]])


@dataclass(eq=False)
class RunScores:
    """The seeds of one run on one task: the unit that is compared and ranked."""

    entry: ManifestEntry
    """The first seed's entry."""
    planned: int = 0
    rejected: int = 0
    setup: str = ""
    """A digest of the test set, the grader and the metric, which are all that two scores must share to be compared."""
    scores: dict[int | None, np.ndarray] = field(default_factory=dict)
    """By seed, a value for each item whose mean is the metric: its grade, or else its jackknife pseudo-value.

    A run with neither training nor shots has the one seed None.
    """
    grades: dict[int | None, np.ndarray] = field(default_factory=dict)
    """By seed, the grader's own value for each item."""
    class_rows: dict[int | None, ClassRows] = field(default_factory=dict)
    """By seed, what a metric of classes is computed from."""
    records: dict[str, Record] = field(default_factory=dict)
    """The seeds' records by file name, in format 2 and without their items."""
    item_ids: str = ""
    """The items' ids, joined by spaces, so that all runs on a test set can share one copy."""
    seen: Seen | None = None
    """The items of the test set that it lacks, because it trained on them elsewhere."""
    shared: dict[str, int] = field(default_factory=dict)
    """The number of test items that its task has in common with each other task."""
    step: float = 0.0
    """With a metric of classes, how far one more item of the smallest class could move the score."""
    made_with: dict[str, None] = field(default_factory=dict)
    """The other software or device of the seeds that keep an earlier record, as an ordered set."""
    family: set[str] = field(default_factory=set)
    """The fingerprints of its trainings, and of those that they start from or are taught by."""

    def add(self, result: RunResult) -> None:
        """Count one more seed, and keep its scores if it has any."""
        self.planned += 1
        self.made_with |= dict.fromkeys(result.entry.made_with)
        self.rejected += bool(result.reasons)
        if result.scores and result.record and result.record_path:
            record = concealed(result.record)
            assert record.scores
            scores, seed, grader = record.scores, result.entry.label.seed, record.recipes["eval"]["grader"]
            self.scores[seed], self.grades[seed] = item_scores(scores), item_grades(scores)
            self.step = max(self.step, largest_step(scores))
            self.item_ids, self.seen = sys.intern(" ".join(sorted(scores.items))), scores.seen
            metric = None
            if scores.classified:
                # The recipe names the class of an F1. Its number in the scores depends on which items were asked.
                metric = record.recipes["eval"].get("metric", scores.classified.metric)
                self.class_rows[seed] = ClassRows(scores.classified.metric, *map(np.array, scores.classified.rows()))
            test_set = " ".join(sorted([*scores.items, *scores.left_out]))
            self.setup = digest([test_set, grader["name"], grader.get("judge") or grader["content"], metric])
            if record.training:
                self.family.update(
                    filter(None, (each.fingerprint("train") for each in record.rounds)), sources_of(record)
                )
            classified = scores.classified and scores.classified.replace(items={})
            without_items = scores.replace(items={}, classified=classified)
            self.records[result.record_path.name] = record.replace(scores=without_items)

    def has_score_of(self, entry: ManifestEntry) -> bool:
        """Tell whether the entry is a seed of this run, and has a score."""
        own = self.entry
        is_same_run = entry.role == own.role and entry.label.replace(seed=own.label.seed) == own.label
        return is_same_run and entry.label.seed in self.scores

    def with_seeds(self, seeds: Sequence[int]) -> "RunScores":
        """Return the run with only these seeds. If none are named, or it has none, it stays whole."""
        if not seeds or set(self.seeds) <= set(seeds):
            return self
        names = {name: seed for name, seed in zip(self.records, self.scores, strict=True) if seed in seeds}
        scores = {seed: self.scores[seed] for seed in names.values()}
        grades = {seed: self.grades[seed] for seed in names.values()}
        return replace(self, scores=scores, grades=grades, records={name: self.records[name] for name in names})

    def on_items(self, ids: Container[str]) -> "RunScores":
        """Return the run as if only these items had been asked. A metric of classes is computed anew."""
        own = self.item_ids.split()
        is_kept = np.array([item in ids for item in own])
        grades = {seed: values[is_kept] for seed, values in self.grades.items()}
        class_rows = {seed: self.class_rows[seed].of(is_kept) for seed in grades if seed in self.class_rows}
        return replace(
            self,
            scores=grades | {seed: pseudo_values(*rows) for seed, rows in class_rows.items()},
            grades=grades,
            class_rows=class_rows,
            item_ids=" ".join(compress(own, is_kept)),
            step=max((one_items_reach(*rows) for rows in class_rows.values()), default=0.0),
        )

    def paired_with(self, other: "RunScores | None") -> tuple["RunScores", "RunScores"] | None:
        """Return both runs on the items that neither leaves out. None if they have no test set or item in common."""
        if other is None or other.setup != self.setup:
            return None
        if self.item_ids == other.item_ids:
            return self, other
        shared = set(self.item_ids.split()) & set(other.item_ids.split())
        return (self.on_items(shared), other.on_items(shared)) if shared else None

    @property
    def score(self) -> float:
        return float(np.mean(list(self.scores.values())))

    @property
    def table(self) -> np.ndarray:
        """The [seeds, items] scores."""
        return np.array(list(self.scores.values()))

    @property
    def measure(self) -> str:
        """Name what the score measures, in words that can head a column."""
        return measure_of(next(iter(self.records.values())))

    @property
    def seeds(self) -> list[int]:
        return [seed for seed in self.scores if seed is not None]

    @property
    def seed_scores(self) -> dict[int, float]:
        return {seed: float(self.scores[seed].mean()) for seed in self.seeds}

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == self.planned

    @property
    def is_ranked(self) -> bool:
        """A run needs all its seeds, because ranking the survivors would favour a recipe that often fails."""
        return self.entry.role == "ranked" and self.is_complete

    def beside(self, other: "RunScores | None") -> tuple[np.ndarray, np.ndarray] | None:
        """Return both runs' tables, of the seeds and the items that both have. None if there are none."""
        if not (pair := self.paired_with(other)):
            return None
        if not all(run.seeds for run in pair):
            return pair[0].table, pair[1].table
        seeds = [seed for seed in self.seeds if seed in pair[1].scores]
        ours, theirs = (np.array([run.scores[seed] for seed in seeds]) for run in pair)
        return (ours, theirs) if seeds else None

    def minus(self, other: "RunScores | None") -> np.ndarray | None:
        """Return the [seeds, items] differences from the same seeds of `other`. An untrained run pairs with all."""
        tables = self.beside(other)
        return tables[0] - tables[1] if tables else None

    def shared_items(self, other: "RunScores") -> int:
        """Count the test items that this run's task has in common with the other's."""
        size, other_size = (len(next(iter(run.scores.values()))) for run in (self, other))
        shared = size if self.item_ids == other.item_ids else self.shared.get(other.entry.label.task, 0)
        return min(shared, size, other_size)


def teacher_of(record: Record) -> dict[str, Any]:
    """Return the recipe of a trained run's teacher, with its "model", and its "train" if a run is the teacher."""
    return record.recipes["train"]["teacher"] or record.recipes.get("teach", {})


def sources_of(record: Record) -> list[str]:
    """Return the fingerprints of the other runs' trainings that a trained run starts from or is taught by."""
    first = record.rounds[0]
    return list(filter(None, (first.recipes["train"]["parent"], teacher_of(first).get("train"))))


ModelAndRun = tuple[str | None, str | None]
TaskRuns = dict[ModelAndRun, RunScores]
"""The scored runs of one task. A baseline that guesses has the model None."""
