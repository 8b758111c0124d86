"""Builds a pipeline's leaderboard from its manifest and records alone, at a run's end and for `leaderboard`."""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.leaderboard.gathering import gather_runs
from tuneproof.leaderboard.judges import judge_summaries
from tuneproof.leaderboard.payments import paid_by_run
from tuneproof.leaderboard.rows import averages, comparison, rounded, score_row, transfer_row
from tuneproof.leaderboard.run_scores import RunScores, TaskRuns
from tuneproof.leaderboard.schema import (
    Comparison,
    LeaderboardData,
    RejectedRun,
    ScoreRow,
    SupersededRecord,
    SweepCandidate,
    UnscoredRun,
)
from tuneproof.leaderboard.stats.comparisons import Contest
from tuneproof.leaderboard.stats.conclusions import conclude
from tuneproof.records.concealing import concealed
from tuneproof.records.files import Manifest, Record, superseded_records
from tuneproof.records.runs import RunResult
from tuneproof.stages.receipts import Label
from tuneproof.stages.scores import Overlap

WRITER = 3
"""Raise this whenever the same records give other tables. tests/leaderboard/test_writer.py fails until you do."""


class Leaderboard(NamedTuple):
    name: str
    board: LeaderboardData
    records: dict[str, Record]
    """The records of the rows and the rejected runs, by file name. Their items are left out."""


def build_leaderboard(folder: Path) -> Leaderboard:
    """Return the leaderboard of the pipeline whose results are in `folder`."""
    runs = gather_runs(folder)
    manifest, tasks = runs.manifest, runs.tasks
    records = {name: record for run in (*runs.candidates, *runs.own_runs) for name, record in run.records.items()}
    trainings = {str(record.fingerprint("train")): record for record in records.values() if record.training}
    transfer = [transfer_row(run, tasks[run.entry.label.task]) for run in runs.transfers]
    overlaps = _overlaps(records.values())
    rows: list[ScoreRow] = []
    comparisons: list[Comparison] = []
    conclusions = []
    for task, task_runs in tasks.items():
        contest = Contest(task_runs.values())
        task_rows = {run: score_row(run, task_runs, contest, trainings) for run in contest.runs}
        rows += task_rows.values()
        comparisons += filter(None, (comparison(a, b, task_runs, contest) for a, b in contest.pairs()))
        conclusions.append(conclude(task, runs, contest, task_rows, transfer, overlaps.get(task)))
    rejected = [result for result in runs.unscored if result.reasons]
    waiting = [result.entry for result in runs.unscored if not result.reasons]
    board = LeaderboardData(
        written_by=writer_version(),
        split=manifest.split,
        margin=rounded(manifest.margin / 100),
        conclusions=conclusions,
        rows=rows,
        comparisons=comparisons,
        transfer=transfer,
        weights=manifest.weights,
        averages=list(averages(tasks, manifest.weights)),
        sweeps=[_candidate(run, tasks[run.entry.label.task]) for run in runs.candidates],
        races=manifest.races,
        overlap=overlaps,
        judges=judge_summaries(
            [*records.values(), *(record for run in runs.transfers for record in run.records.values())]
        ),
        paid=paid_by_run(runs),
        rejected=list(map(_rejected, rejected)),
        blocked=[UnscoredRun(**_names(entry.label)) for entry in waiting if entry.blocked and not entry.skipped],
        skipped=[UnscoredRun(**_names(entry.label)) for entry in waiting if entry.skipped],
        unfinished=[UnscoredRun(**_names(entry.label)) for entry in waiting if not (entry.blocked or entry.skipped)],
        superseded=_superseded(folder, manifest),
    )
    for result in rejected:
        if result.record_path and result.record and not result.faults:
            records[result.record_path.name] = concealed(result.record)
    return Leaderboard(folder.resolve().name, board, records)


def writer_version() -> str:
    """Return the package's version with the number of the tables' writer: "0.3.0+1"."""
    return f"{metadata.version('tuneproof')}+{WRITER}"


def _names(label: Label) -> dict[str, Any]:
    return label.model_dump(exclude={"split"})


def _overlaps(records: Iterable[Record]) -> dict[str, Overlap]:
    """Return each task's overlap. Where runs have training data of their own, it is the largest."""
    found = [(record.label.task, record.training_overlap) for record in records if record.training_overlap]
    return dict(sorted(found, key=lambda pair: (pair[0], pair[1].removed + pair[1].near)))


def _candidate(run: RunScores, task_runs: TaskRuns) -> SweepCandidate:
    label = run.entry.label
    winner = task_runs.get((label.model, label.run))
    chosen = winner is not None and winner.entry.label.variant == label.variant
    names = label.model_dump(exclude={"split", "seed"})
    return SweepCandidate(**names, validation_score=rounded(run.score), seeds=run.seeds, chosen=chosen)


def _rejected(result: RunResult) -> RejectedRun:
    return RejectedRun(
        **_names(result.entry.label),
        codes=[reason.code for reason in result.reasons],
        reasons=list(map(str, result.reasons)),
        record=result.record_path and result.record_path.name,
    )


def _superseded(folder: Path, manifest: Manifest) -> list[SupersededRecord]:
    listed = [
        SupersededRecord(
            **record.label.model_dump(),
            score=record.scores and rounded(record.scores.score),
            items=record.scores and len(record.scores.items),
            date=record.day,
            record=path.name,
        )
        for path, record in superseded_records(folder, manifest)
    ]
    return sorted(listed, key=lambda old: (old.task, str(old.model), str(old.run)))
