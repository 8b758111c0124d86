"""The leaderboard, as a function of a manifest and its records."""

from pathlib import Path
from typing import Literal

import numpy as np

from tuneproof.leaderboard.records import read_manifest
from tuneproof.leaderboard.standing import Standing, standings
from tuneproof.leaderboard.statistics import Lift, paired_lift
from tuneproof.recipe.pipeline import BASE
from tuneproof.storage import Frozen

DIGITS = 6


class Row(Frozen):
    model: str
    task: str
    run: str
    method: str
    score: float
    lift: float | None
    lift_interval: tuple[float, float] | None
    parent: str | None
    parent_lift: float | None
    parent_lift_interval: tuple[float, float] | None
    items: int
    seeds: list[int]
    seeds_planned: int


class Absent(Frozen):
    model: str
    task: str
    run: str
    seed: int | None


class Rejected(Absent):
    codes: list[str]
    reasons: list[str]


class Board(Frozen):
    format: Literal[1] = 1
    split: str
    rows: list[Row]
    rejected: list[Rejected]
    blocked: list[Absent]
    """Not trained, because a run that they build on was rejected."""
    unfinished: list[Absent]


def build_board(folder: Path) -> Board:
    manifest = read_manifest(folder)
    scored: dict[tuple[str, str], dict[str, list[Standing]]] = {}
    planned: dict[tuple[str, str, str], int] = {}
    rejected: list[Rejected] = []
    blocked: list[Absent] = []
    unfinished: list[Absent] = []
    for standing in standings(folder, manifest):
        label = standing.entry.label
        model, task, run = key = str(label.model), label.task, str(label.run)
        planned[key] = planned.get(key, 0) + 1
        absent = Absent(model=model, task=task, run=run, seed=label.seed)
        if standing.items:
            scored.setdefault((model, task), {}).setdefault(run, []).append(standing)
        elif reasons := standing.reasons:
            codes = [reason.code for reason in reasons]
            rejected.append(Rejected(**dict(absent), codes=codes, reasons=list(map(str, reasons))))
        else:
            (blocked if standing.entry.blocked else unfinished).append(absent)
    rows = []
    for (model, task), runs in scored.items():
        group = [_row(model, task, run, runs, planned[model, task, run]) for run in runs]
        rows += sorted(group, key=lambda row: (-row.score, row.run))
    return Board(split=manifest.split, rows=rows, rejected=rejected, blocked=blocked, unfinished=unfinished)


def _row(model: str, task: str, run: str, runs: dict[str, list[Standing]], planned: int) -> Row:
    own, entry = runs[run], runs[run][0].entry
    scores = np.array([_vector(standing) for standing in own])
    lift = Lift(0, 0, 0) if run == BASE else _lift(own, runs.get(BASE, []))
    over_parent = _lift(own, runs.get(entry.parent, [])) if entry.parent else None
    return Row(
        model=model,
        task=task,
        run=run,
        method=entry.method,
        score=round(float(scores.mean()), DIGITS),
        lift=lift and lift.value,
        lift_interval=lift and (lift.low, lift.high),
        parent=entry.parent,
        parent_lift=over_parent and over_parent.value,
        parent_lift_interval=over_parent and (over_parent.low, over_parent.high),
        items=scores.shape[1],
        seeds=[seed for standing in own if (seed := standing.entry.label.seed) is not None],
        seeds_planned=0 if run == BASE else planned,
    )


def _vector(standing: Standing) -> np.ndarray:
    items = standing.items or {}
    return np.array([items[key] for key in sorted(items)])


def _lift(own: list[Standing], others: list[Standing]) -> Lift | None:
    """Each seed against the same seed of the other run. The base model has none, and stands against all."""
    by_seed = {other.entry.label.seed: other for other in others}
    pairs = [(one, other) for one in own if (other := by_seed.get(one.entry.label.seed) or by_seed.get(None))]
    if not pairs:
        return None
    lift = paired_lift(np.array([_vector(one) - _vector(other) for one, other in pairs]))
    return Lift(*(round(value, DIGITS) + 0.0 for value in lift))
