"""This module builds a pipeline's leaderboard, which is a function of its manifest and its records."""

from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.leaderboard.records import Manifest, Record, RecordStore, read_manifest, read_record
from tuneproof.leaderboard.rows import RunScores, TaskRuns, averages, rounded, task_rows
from tuneproof.leaderboard.runs import RunResult, current_runs
from tuneproof.leaderboard.schema import LeaderboardData, RejectedRun, SupersededRecord, SweepCandidate, UnscoredRun
from tuneproof.stages.code_lock import source_digest
from tuneproof.stages.receipts import Label
from tuneproof.storage import digest


class Leaderboard(NamedTuple):
    name: str
    board: LeaderboardData
    records: dict[str, Record]
    """These are the records of the rows and the rejected runs, by file name. Their items are left out."""


def build_leaderboard(folder: Path) -> Leaderboard:
    """Return the leaderboard of the pipeline whose results are in `folder`."""
    manifest = read_manifest(folder)
    # Both are keyed by the label without its seed. A sweep's winner is in both, with its score on either split.
    runs: dict[Label, RunScores] = {}
    candidates: dict[Label, RunScores] = {}
    unscored: dict[Label, RunResult] = {}
    for result in current_runs(folder):
        entry = result.entry
        group = candidates if entry.role == "candidate" else runs
        run = group.setdefault(entry.label.model_copy(update={"seed": None}), RunScores(entry))
        run.add(result)
        if not result.scores:
            unscored.setdefault(entry.label, result)
    runs = {label: run for label, run in runs.items() if run.scores}
    candidates = {label: run for label, run in candidates.items() if run.scores}

    records = {name: record for run in (*candidates.values(), *runs.values()) for name, record in run.records.items()}
    trainings = {str(record.fingerprint("train")): record for record in records.values() if record.training}
    overlaps = [(record.label.task, record.training.overlap) for record in trainings.values() if record.training]
    tasks: dict[str, TaskRuns] = {task: {} for task in manifest.weights}
    for label, run in runs.items():
        tasks[label.task][label.model, label.run] = run
    rejected = [result for result in unscored.values() if result.reasons]
    waiting = [result.entry for result in unscored.values() if not result.reasons]
    board = LeaderboardData(
        written_by=writer_version(),
        split=manifest.split,
        rows=[row for task_runs in tasks.values() for row in task_rows(task_runs, trainings)],
        weights=manifest.weights,
        averages=list(averages(tasks, manifest.weights)),
        sweeps=[_candidate(label, run, chosen=label in runs) for label, run in candidates.items()],
        overlap={task: overlap for task, overlap in overlaps if overlap},
        rejected=list(map(_rejected, rejected)),
        blocked=[UnscoredRun(**_names(entry.label)) for entry in waiting if entry.blocked and not entry.skipped],
        skipped=[UnscoredRun(**_names(entry.label)) for entry in waiting if entry.skipped],
        unfinished=[UnscoredRun(**_names(entry.label)) for entry in waiting if not (entry.blocked or entry.skipped)],
        superseded=_superseded(folder, manifest),
    )
    for result in rejected:
        if result.record_path and result.record and not result.faults:
            records[result.record_path.name] = result.record
    return Leaderboard(folder.resolve().name, board, records)


@cache
def writer_version(root: Path = Path(__file__).parents[2]) -> str:
    """Return the package's version with a digest of the code and templates that make the tables: "0.2.0+1a2b3c4d".

    The digest tells two writers apart even if nobody raised the version between them.
    """
    templates = [root / "tuneproof/leaderboard/page" / name for name in ("page.html", "page.css", "page.js")]
    texts = [path.read_text(encoding="utf-8") for path in templates]  # This reads any line end as "\n".
    return f"{metadata.version('tuneproof')}+{digest([source_digest('tuneproof.leaderboard.files', root), texts])[:8]}"


def _names(label: Label) -> dict[str, Any]:
    return label.model_dump(exclude={"split"})


def _candidate(label: Label, run: RunScores, chosen: bool) -> SweepCandidate:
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
    listed = []
    for path in RecordStore(folder).superseded(manifest):
        if record := read_record(path):
            score = record.scores and rounded(record.scores.mean)
            listed.append(SupersededRecord(**record.label.model_dump(), score=score, record=path.name))
    return sorted(listed, key=lambda old: (old.task, str(old.model), str(old.run), old.seed or 0, old.record))
