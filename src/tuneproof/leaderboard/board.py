"""The leaderboard, as a function of a manifest and its records."""

from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.leaderboard.records import Manifest, Record, RecordStore, read_manifest, read_record
from tuneproof.leaderboard.rows import Runs, averages, rounded, task_rows
from tuneproof.leaderboard.schema import Absent, Board, Candidate, Rejected, Superseded
from tuneproof.leaderboard.series import Series
from tuneproof.leaderboard.standing import Standing, standings
from tuneproof.stages.receipts import Label


class Leaderboard(NamedTuple):
    name: str
    board: Board
    records: dict[str, Record]
    """Of the rows and the rejected runs, by file name, without their items."""


def build_leaderboard(folder: Path) -> Leaderboard:
    manifest = read_manifest(folder)
    found: dict[tuple[Label, bool], Series] = {}
    unscored: dict[Label, Standing] = {}
    for standing in standings(folder, manifest):
        entry = standing.entry
        series = found.setdefault(
            (entry.label.model_copy(update={"seed": None}), entry.role == "candidate"), Series(entry)
        )
        series.planned += 1
        if standing.scores and standing.record and standing.path:
            series.add(entry, standing.path.name, standing.record)
        else:
            series.rejected += bool(standing.reasons)
            unscored.setdefault(entry.label, standing)

    scored = [series for series in found.values() if series.scores]
    records = {name: record for series in scored for name, record in series.records.items()}
    trainings = {str(record.fingerprint("train")): record for record in records.values() if record.training}
    tasks: dict[str, Runs] = {task: {} for task in manifest.weights}
    for series in scored:
        if series.entry.role != "candidate":
            tasks[series.entry.label.task][series.entry.label.model, series.entry.label.run] = series
    rejected = [standing for standing in unscored.values() if standing.reasons]
    waiting = [standing.entry for standing in unscored.values() if not standing.reasons]
    board = Board(
        split=manifest.split,
        rows=[row for runs in tasks.values() for row in task_rows(runs, trainings)],
        weights=manifest.weights,
        averages=list(averages(tasks, manifest.weights)),
        sweeps=[_candidate(series, found) for series in scored if series.entry.role == "candidate"],
        overlap={
            one.label.task: one.training.overlap for one in trainings.values() if one.training and one.training.overlap
        },
        rejected=list(map(_rejected, rejected)),
        blocked=[Absent(**_names(entry.label)) for entry in waiting if entry.blocked and not entry.skipped],
        skipped=[Absent(**_names(entry.label)) for entry in waiting if entry.skipped],
        unfinished=[Absent(**_names(entry.label)) for entry in waiting if not (entry.blocked or entry.skipped)],
        superseded=_superseded(folder, manifest),
    )
    records |= {one.path.name: one.record for one in rejected if one.path and one.record and not one.faults}
    return Leaderboard(folder.resolve().name, board, records)


def _names(label: Label) -> dict[str, Any]:
    return label.model_dump(exclude={"split"})


def _candidate(series: Series, found: dict[tuple[Label, bool], Series]) -> Candidate:
    label = series.entry.label
    final = found.get((label.model_copy(update={"seed": None}), False))
    names = label.model_dump(exclude={"split", "seed"})
    return Candidate(
        **names, validation_score=rounded(series.score), seeds=series.seeds, chosen=bool(final and final.scores)
    )


def _rejected(standing: Standing) -> Rejected:
    return Rejected(
        **_names(standing.entry.label),
        codes=[reason.code for reason in standing.reasons],
        reasons=list(map(str, standing.reasons)),
        record=standing.path and standing.path.name,
    )


def _superseded(folder: Path, manifest: Manifest) -> list[Superseded]:
    listed = [
        Superseded(**record.label.model_dump(), score=record.scores and rounded(record.scores.mean), record=path.name)
        for path in RecordStore(folder).superseded(manifest)
        if (record := read_record(path))
    ]
    return sorted(listed, key=lambda one: (one.task, str(one.model), str(one.run), one.seed or 0, one.record))
