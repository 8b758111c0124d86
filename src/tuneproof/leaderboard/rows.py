"""The rows of a leaderboard: each task's, and the average across tasks."""

from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import numpy as np

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.records import Record
from tuneproof.leaderboard.schema import Average, ScoreRow
from tuneproof.leaderboard.series import Series, shared_ranks
from tuneproof.leaderboard.statistics import Lift, average_lift, paired_lift
from tuneproof.stages.scores import Probing

DIGITS = 6
Runs = dict[tuple[str | None, str | None], Series]
"""One task's series, by model and run."""


def rounded(value: float) -> float:
    """So that a table has the same bytes on every machine."""
    return round(float(value), DIGITS) + 0.0


def task_rows(runs: Runs, trainings: dict[str, Record]) -> Iterator[ScoreRow]:
    """`trainings` holds the record of every training of the pipeline, by its fingerprint."""
    ordered = sorted(runs.values(), key=lambda series: (-rounded(series.score), str(series.entry.label.run)))
    ranks: dict[int, int] = {}
    for setup in {series.setup for series in ordered}:
        ranked = [series for series in ordered if series.is_ranked and series.setup == setup]
        ranks.update(
            zip(map(id, ranked), shared_ranks(ranked, [rounded(one.score) for one in ranked], _lift), strict=True)
        )
    for series in ordered:
        yield _row(series, runs, ranks.get(id(series)), trainings)


def _lift(series: Series, other: Series | None) -> Lift | None:
    differences = series.minus(other)
    return None if differences is None else paired_lift(differences)


def _lift_fields(prefix: str, lift: Lift | None) -> dict[str, Any]:
    if lift is None:
        return {}
    fields = {
        "": rounded(lift.value),
        "_interval": (rounded(lift.low), rounded(lift.high)),
        "_significant": lift.is_significant,
    }
    return {prefix + key: value for key, value in fields.items()} | (
        {} if lift.p is None else {f"{prefix}_p": float(f"{lift.p:.4g}")}
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return rounded(fmean(known)) if known else None


def _mean_probing(seeds: list[Probing]) -> Probing:
    return Probing(
        success=rounded(fmean(one.success for one in seeds)), first_turn=_mean(one.first_turn for one in seeds)
    )


def _row(series: Series, runs: Runs, rank: int | None, trainings: dict[str, Record]) -> ScoreRow:
    entry, label, records = series.entry, series.entry.label, list(series.records.values())
    scores = [record.scores for record in records if record.scores]
    costs = [record.cost["train"] for record in records if "train" in record.cost]
    compared: dict[str, Any] = _lift_fields("lift", Lift(0, 0, 0, None)) if label.run == BASE else {}
    if entry.train and (differences := series.minus(runs.get((label.model, BASE)))) is not None:
        counts = {"gained": (differences > 0).sum(axis=1).mean(), "lost": (differences < 0).sum(axis=1).mean()}
        compared = _lift_fields("lift", paired_lift(differences)) | {key: rounded(n) for key, n in counts.items()}
    if entry.parent:
        compared |= _lift_fields("parent_lift", _lift(series, runs.get((label.model, entry.parent))))
    return ScoreRow(
        task=label.task,
        model=label.model,
        run=str(label.run),
        method=entry.method,
        role=entry.role,
        variant=label.variant,
        rank=rank,
        verdict="not trained" if not entry.train else "proved" if len(records) == series.planned else "partly proved",
        score=rounded(series.score),
        parent=entry.parent,
        items=len(next(iter(series.scores.values()))),
        seeds=series.seeds,
        seeds_planned=series.planned if entry.train else 0,
        seeds_rejected=series.rejected,
        truncated=_mean(one.truncated for one in scores),
        unparsed=_mean(one.unparsed for one in scores),
        pass_at={k: rounded(fmean(one.pass_at[k] for one in scores)) for k in scores[0].pass_at},
        probing={kind: _mean_probing([one.probing[kind] for one in scores]) for kind in scores[0].probing},
        classes={name: rounded(fmean(one.classes[name].score for one in scores)) for name in scores[0].classes},
        tokens=_mean(record.training.tokens for record in records if record.training),
        seconds=_mean(_device_seconds(record) for record in records if "train" in record.cost),
        total_seconds=_mean(_total_seconds(record, trainings) for record in records if record.training),
        peak_memory_mb=max((cost.peak_memory_mb for cost in costs), default=None),
        fingerprint=entry.train or entry.eval,
        records=list(series.records),
        **compared,
    )


def _device_seconds(record: Record) -> float:
    """With the writing of its demonstrations."""
    roles = record.cost.keys() & {"train", "teach"}
    return sum(record.cost[role].seconds * max(1, record.recipes[role]["runtime"]["gpus"]) for role in sorted(roles))


def _total_seconds(record: Record, trainings: dict[str, Record]) -> float | None:
    """None if the record of a run that it builds on is missing."""
    seconds, waiting, counted = 0.0, [record], set()
    while waiting:
        seconds, recipes = seconds + _device_seconds(waiting[-1]), waiting.pop().recipes
        for earlier in (
            recipes["train"]["parent"],
            (recipes["train"]["teacher"] or recipes.get("teach", {})).get("train"),
        ):
            if earlier and earlier not in trainings:
                return None
            if earlier and earlier not in counted:
                counted.add(earlier)
                waiting.append(trainings[earlier])
    return seconds


def averages(tasks: dict[str, Runs], weights: dict[str, float]) -> Iterator[Average]:
    """For each run that has all its scores on every task with a weight."""
    weighted = {task: weight for task, weight in weights.items() if weight}
    if len(weighted) < 2 or weighted.keys() - tasks.keys():
        return
    found = {key: [tasks[task].get(key) for task in weighted] for key in tasks[next(iter(weighted))]}
    whole = {key: [one for one in parts if one and len(one.scores) == one.planned] for key, parts in found.items()}
    whole = {key: parts for key, parts in whole.items() if len(parts) == len(weighted)}

    def lift(key: Any, other: Any) -> Lift | None:
        pairs = [one.minus(two) for one, two in zip(whole[key], whole.get(other, []), strict=False)]
        differences = [pair for pair in pairs if pair is not None]
        return average_lift(differences, list(weighted.values())) if len(differences) == len(weighted) else None

    scores = {
        key: rounded(np.average([one.score for one in parts], weights=list(weighted.values())))
        for key, parts in whole.items()
    }
    ordered = sorted(whole, key=lambda key: (-scores[key], str(key[1])))
    ranked = [key for key in ordered if whole[key][0].is_ranked]
    ranks = dict(zip(ranked, shared_ranks(ranked, [scores[key] for key in ranked], lift), strict=True))
    for key in ordered:
        over_base = lift(key, (key[0], BASE)) if whole[key][0].entry.train else None
        yield Average(
            model=key[0], run=str(key[1]), rank=ranks.get(key), score=scores[key], **_lift_fields("lift", over_base)
        )
