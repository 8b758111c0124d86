"""Adds up what a training cost with its parents and teachers, and finds who leads at equal budget."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from tuneproof.leaderboard.stats.comparisons import teacher_training
from tuneproof.records.files import CurvePoint, Record

Trainings = dict[str, Record]
"""A pipeline's records, by the fingerprint of their training."""


def device_seconds(record: Record) -> float:
    """Return what a training cost, with the writing of its demonstrations."""
    kinds = sorted(record.cost.keys() & {"train", "teach"})
    return sum(record.cost[kind].seconds * max(1, record.recipes[kind]["runtime"]["gpus"]) for kind in kinds)


def total_seconds(record: Record, trainings: Trainings) -> float | None:
    """Return what a training cost with its parents and teachers, or None if the record of one is missing."""
    lineage = _lineage(record, trainings)
    return sum(map(device_seconds, lineage)) if lineage else None


def total_work(record: Record, trainings: Trainings) -> float | None:
    """Return the work of a training with its parents' and teachers', or None if that of one is unknown."""
    work = [earlier.training.work_seconds if earlier.training else None for earlier in _lineage(record, trainings)]
    return sum(filter(None, work)) if work and None not in work else None


def work_unit(record: Record) -> str:
    return "card-seconds" if record.recipes["train"]["runtime"]["device"] == "cuda" else "core-seconds"


def _lineage(record: Record, trainings: Trainings) -> list[Record]:
    """Return a training and all that it builds on, each once, or nothing if the record of one is missing."""
    lineage, counted = [record], set()
    for later in lineage:
        for earlier in filter(None, (later.recipes["train"]["parent"], teacher_training(later))):
            if earlier not in trainings:
                return []
            if earlier not in counted:
                counted.add(earlier)
                lineage.append(trainings[earlier])
    return lineage


def mean_curve(seeds: Sequence[Record], trainings: Trainings) -> Iterator[tuple[int, float, float]]:
    """Yield each step that all seeds evaluated, with their mean work, parents' included, and their mean score."""
    curves = []
    for record in seeds:
        training, total = record.training, total_work(record, trainings)
        if training is None or total is None:
            return
        before = total - (training.work_seconds or 0)
        curves.append({point.step: (before + point.work_seconds, point.score) for point in training.curve})
    for step in sorted(set.intersection(*map(set, curves)) if curves else ()):
        work, scores = zip(*(curve[step] for curve in curves), strict=True)
        yield step, fmean(work), fmean(scores)


class Lead(NamedTuple):
    curve: int
    since: float
    """It has been ahead from this much work on, and never behind since."""


def lead_at_equal_budget(curves: Sequence[Sequence[CurvePoint]], budget: float) -> Lead | None:
    """Return the curve that is alone ahead once each has had up to this much work, or None if the best are level.

    A curve counts with its last point that the budget pays for. So a run that has ended keeps its last score.
    """
    points = [(point.work_seconds, index, point.score) for index, curve in enumerate(curves) for point in curve]
    affordable = sorted((point for point in points if point[0] <= budget), key=lambda point: point[0])
    scores: dict[int, float] = {}
    lead, ahead = None, []
    for work, arrivals in groupby(affordable, key=lambda point: point[0]):
        scores.update((index, score) for _, index, score in arrivals)
        top = max(scores.values())
        ahead = [index for index, score in scores.items() if score == top]
        if not (lead and lead.curve in ahead):
            lead = Lead(ahead[0], work) if len(ahead) == 1 else None
    return lead if len(ahead) == 1 else None
