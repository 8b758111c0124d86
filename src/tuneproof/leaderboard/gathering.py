"""Gathers a pipeline's records into runs, and sorts those by role, for board.py, `show` and `compare`."""

from pathlib import Path
from typing import NamedTuple

from tuneproof.leaderboard.run_scores import RunScores, TaskRuns
from tuneproof.records.files import Manifest, read_manifest
from tuneproof.records.runs import RunResult, current_runs
from tuneproof.records.shared_items import known_shared_items
from tuneproof.stages.receipts import Label


class PipelineRuns(NamedTuple):
    folder: Path
    manifest: Manifest
    tasks: dict[str, TaskRuns]
    """Each task's own runs, best first."""
    candidates: list[RunScores]
    """A sweep's winner is here with its validation score, and in `tasks` with its test score."""
    transfers: list[RunScores]
    """The scores of runs on the tasks in their own task's `also_test`."""
    unscored: list[RunResult]

    @property
    def own_runs(self) -> list[RunScores]:
        return [run for runs in self.tasks.values() for run in runs.values()]

    @property
    def scored(self) -> list[RunScores]:
        return [*self.own_runs, *self.transfers, *self.candidates]


def gather_runs(folder: Path) -> PipelineRuns:
    """Return the runs of the pipeline whose results are in `folder`."""
    manifest = read_manifest(folder)
    runs: dict[tuple[Label, str], RunScores] = {}
    unscored: dict[Label, RunResult] = {}
    shared = known_shared_items(folder)
    for result in current_runs(folder):
        entry = result.entry
        first = RunScores(entry, shared=shared.get(entry.label.task, {}))
        runs.setdefault((entry.label.replace(seed=None), entry.role), first).add(result)
        # A run that has no score on its own task, and never will, is listed there and not again for each transfer.
        is_listed_already = entry.role == "transfer" and (entry.blocked or entry.skipped or _failed_its_proof(result))
        if not (result.scores or is_listed_already):
            unscored.setdefault(entry.label, result)

    scored = [run for run in runs.values() if run.scores]
    candidates = [run for run in scored if run.entry.role == "candidate"]
    transfers = [run for run in scored if run.entry.role == "transfer"]
    tasks: dict[str, TaskRuns] = {task: {} for task in manifest.weights}
    for run in sorted(scored, key=lambda run: (-round(run.score, 6), str(run.entry.label.run))):
        if run.entry.role not in ("candidate", "transfer"):
            tasks[run.entry.label.task][run.entry.label.model, run.entry.label.run] = run
    return PipelineRuns(folder, manifest, tasks, candidates, transfers, list(unscored.values()))


def _failed_its_proof(result: RunResult) -> bool:
    return bool(result.record and result.record.verdict and result.record.verdict.reasons)
