"""This module compares and ranks runs, for board.py: the rows of each task, and the average across tasks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.records import ManifestEntry, Record
from tuneproof.leaderboard.runs import RunResult
from tuneproof.leaderboard.schema import Average, ScoreRow
from tuneproof.leaderboard.statistics import Lift, average_lift, paired_lift, shared_ranks
from tuneproof.stages.scores import Probing
from tuneproof.storage import digest

DIGITS = 6


@dataclass(eq=False)
class RunScores:
    """This gathers the seeds of one run on one task. It is the unit that is compared and ranked."""

    entry: ManifestEntry
    """This is the first seed's entry."""
    planned: int = 0
    rejected: int = 0
    setup: str = ""
    """This names the test set and the way of evaluating. Only equal setups are compared."""
    scores: dict[int | None, np.ndarray] = field(default_factory=dict)
    """This holds each item's score, by seed. An untrained run has the one seed None."""
    records: dict[str, Record] = field(default_factory=dict)
    """This holds the seeds' records by file name, without their items."""

    def add(self, result: RunResult) -> None:
        """Count one more seed, and keep its scores if it has any."""
        self.planned += 1
        self.rejected += bool(result.reasons)
        if result.scores and result.record and result.record_path:
            items, recipe = result.scores.items, result.record.recipes["eval"]
            self.setup = digest({key: value for key, value in recipe.items() if key not in ("model", "train")})
            self.scores[result.entry.label.seed] = np.array([items[key] for key in sorted(items)])
            without_items = result.scores.model_copy(update={"items": {}})
            self.records[result.record_path.name] = result.record.model_copy(update={"scores": without_items})

    @property
    def score(self) -> float:
        return float(np.mean(list(self.scores.values())))

    @property
    def seeds(self) -> list[int]:
        return [seed for seed in self.scores if seed is not None]

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == self.planned

    @property
    def is_ranked(self) -> bool:
        """A run needs all its seeds, because ranking the survivors would favour a recipe that often fails."""
        return self.entry.role == "ranked" and self.is_complete

    def minus(self, other: "RunScores | None") -> np.ndarray | None:
        """Return the [seeds, items] differences from the same seeds of `other`. An untrained run pairs with all."""
        if other is None or other.setup != self.setup:
            return None
        seeds = [seed for seed in (other if None in self.scores else self).scores if {seed, None} & other.scores.keys()]
        return np.array([self._of_seed(seed) - other._of_seed(seed) for seed in seeds]) if seeds else None

    def _of_seed(self, seed: int | None) -> np.ndarray:
        return self.scores[None if None in self.scores else seed]


ModelAndRun = tuple[str | None, str | None]
TaskRuns = dict[ModelAndRun, RunScores]


def rounded(value: float) -> float:
    """Round a number so that a table has the same bytes on every machine."""
    return round(float(value), DIGITS) + 0.0


def task_rows(runs: TaskRuns, trainings: dict[str, Record]) -> list[ScoreRow]:
    """Return one task's rows, best first. `trainings` holds the pipeline's records by their training's fingerprint."""
    ordered = sorted(runs.values(), key=lambda run: (-rounded(run.score), str(run.entry.label.run)))
    ranks: dict[RunScores, int] = {}
    for setup in {run.setup for run in ordered}:
        ranked = [run for run in ordered if run.is_ranked and run.setup == setup]
        ranks.update(zip(ranked, shared_ranks(ranked, [rounded(run.score) for run in ranked], _lift), strict=True))
    return [_row(run, runs, ranks.get(run), trainings) for run in ordered]


def _row(run: RunScores, runs: TaskRuns, rank: int | None, trainings: dict[str, Record]) -> ScoreRow:
    entry, label = run.entry, run.entry.label
    seeds = [record.scores for record in run.records.values() if record.scores]
    trained = [record for record in run.records.values() if record.training]
    compared = _lift_fields("lift", Lift(0, 0, 0, None)) if label.run == BASE else {}
    if entry.train and (differences := run.minus(runs.get((label.model, BASE)))) is not None:
        compared = _lift_fields("lift", paired_lift(differences))
        compared["gained"] = rounded((differences > 0).sum(axis=1).mean())
        compared["lost"] = rounded((differences < 0).sum(axis=1).mean())
    if entry.parent:
        compared |= _lift_fields("parent_lift", _lift(run, runs.get((label.model, entry.parent))))
    return ScoreRow(
        task=label.task,
        model=label.model,
        run=str(label.run),
        method=entry.method,
        role=entry.role,
        variant=label.variant,
        rank=rank,
        verdict="not trained" if not entry.train else "proved" if run.is_complete else "partly proved",
        score=rounded(run.score),
        parent=entry.parent,
        items=len(next(iter(run.scores.values()))),
        seeds=run.seeds,
        seeds_planned=run.planned if entry.train else 0,
        seeds_rejected=run.rejected,
        truncated=_mean(seed.truncated for seed in seeds),
        unparsed=_mean(seed.unparsed for seed in seeds),
        pass_at={k: rounded(fmean(seed.pass_at[k] for seed in seeds)) for k in seeds[0].pass_at},
        probing={kind: _mean_probing([seed.probing[kind] for seed in seeds]) for kind in seeds[0].probing},
        classes={name: rounded(fmean(seed.classes[name].score for seed in seeds)) for name in seeds[0].classes},
        tokens=_mean(record.training.tokens for record in trained if record.training),
        seconds=_mean(map(_device_seconds, trained)),
        total_seconds=_mean(_total_seconds(record, trainings) for record in trained),
        peak_memory_mb=max((record.cost["train"].peak_memory_mb for record in trained), default=None),
        fingerprint=entry.train or entry.eval,
        records=list(run.records),
        **compared,
    )


def _lift(run: RunScores, other: RunScores | None) -> Lift | None:
    differences = run.minus(other)
    return None if differences is None else paired_lift(differences)


def _lift_fields(name: str, lift: Lift | None) -> dict[str, Any]:
    if lift is None:
        return {}
    fields = {
        name: rounded(lift.value),
        f"{name}_interval": (rounded(lift.low), rounded(lift.high)),
        f"{name}_significant": lift.is_significant,
    }
    return fields if lift.p is None else fields | {f"{name}_p": float(f"{lift.p:.4g}")}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return rounded(fmean(known)) if known else None


def _mean_probing(seeds: list[Probing]) -> Probing:
    success = rounded(fmean(seed.success for seed in seeds))
    return Probing(success=success, first_turn=_mean(seed.first_turn for seed in seeds))


def _device_seconds(record: Record) -> float:
    """Return what a training cost, with the writing of its demonstrations."""
    kinds = sorted(record.cost.keys() & {"train", "teach"})
    return sum(record.cost[kind].seconds * max(1, record.recipes[kind]["runtime"]["gpus"]) for kind in kinds)


def _total_seconds(record: Record, trainings: dict[str, Record]) -> float | None:
    """Return what a training cost with its parents and teachers, or None if the record of one is missing."""
    seconds, waiting, counted = 0.0, [record], set()
    while waiting:
        record = waiting.pop()
        seconds += _device_seconds(record)
        teacher = record.recipes["train"]["teacher"] or record.recipes.get("teach", {})
        for earlier in filter(None, (record.recipes["train"]["parent"], teacher.get("train"))):
            if earlier not in trainings:
                return None
            if earlier not in counted:
                counted.add(earlier)
                waiting.append(trainings[earlier])
    return seconds


def averages(tasks: dict[str, TaskRuns], weights: dict[str, float]) -> Iterator[Average]:
    """Yield the weighted average of each run that has all its scores on every task with a weight, best first."""
    weighted = {task: weight for task, weight in weights.items() if weight}
    if len(weighted) < 2 or weighted.keys() - tasks.keys():
        return
    shares = list(weighted.values())
    complete: dict[ModelAndRun, list[RunScores]] = {}
    for key in tasks[next(iter(weighted))]:
        if all(key in tasks[task] and tasks[task][key].is_complete for task in weighted):
            complete[key] = [tasks[task][key] for task in weighted]

    def lift(key: ModelAndRun, other_key: ModelAndRun) -> Lift | None:
        by_task = [run.minus(other) for run, other in zip(complete[key], complete.get(other_key, []), strict=False)]
        differences = [task for task in by_task if task is not None]
        return average_lift(differences, shares) if len(differences) == len(shares) else None

    scores = {key: rounded(np.average([run.score for run in runs], weights=shares)) for key, runs in complete.items()}
    ordered = sorted(complete, key=lambda key: (-scores[key], str(key[1])))
    ranked = [key for key in ordered if complete[key][0].is_ranked]
    ranks = dict(zip(ranked, shared_ranks(ranked, [scores[key] for key in ranked], lift), strict=True))
    for key in ordered:
        model, run = key
        over_base = _lift_fields("lift", lift(key, (model, BASE))) if complete[key][0].entry.train else {}
        yield Average(model=model, run=str(run), rank=ranks.get(key), score=scores[key], **over_base)
